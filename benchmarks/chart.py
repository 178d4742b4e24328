"""Draws the JSON of benchmarks.speed: python -m benchmarks.chart RESULTS.json CHART.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

results = json.loads(Path(sys.argv[1]).read_text())
cases = {case: times for case, times in results["cases"].items() if "library" in times}
names = {"library": "cuBLASLt + cuDNN or FlashAttention, unpadded, in a CUDA graph"}
rivals = [name for name in next(iter(cases.values())) if not name.startswith("bertfuse")]
figure = Figure(figsize=(8, 1.6 + 0.22 * len(cases) * len(rivals)), dpi=110, layout="constrained")
axes, height = figure.subplots(), 0.8 / len(rivals)
for index, rival in enumerate(rivals):
    places = [row + (index + 0.5) * height - 0.4 for row in range(len(cases))]
    ratios = [times[rival] / times["bertfuse"] for times in cases.values()]
    axes.bar_label(axes.barh(places, ratios, height, label=f"over {names.get(rival, rival)}"), fmt=" {:.2f}x", size=8)
axes.axvline(1, color="black", linewidth=0.8)
axes.set_yticks(range(len(cases)), list(cases))
axes.invert_yaxis()
axes.margins(x=0.1, y=0.01)
axes.set_title(f"Speed-up of bertfuse in FP16, {results['gpu']}")
figure.legend(loc="outside lower center", frameon=False)
figure.savefig(sys.argv[2])
