"""Launches of the kernels that move or normalise rows, or pool them."""

from dataclasses import replace

from pipeline.plugins.constants import GROUP_TOKENS
from pipeline.plugins.launches.call import Call, only
from pipeline.plugins.launches.problem import SLOTS
from pipeline.plugins.ops.bodies import CHOICES
from pipeline.plugins.plan import PROCESSORS, Buffer, Expr, Launch, Size, next_power_of_two

# Up to this many rows, a kernel's time is its latency, which more warps to a row shorten.
_FEW_ROWS = 1024
_MOST_MEASURED = 4096  # positions that one block measures. A batch within that needs no second kernel.
FEWEST_GROUPED_ROWS, _LEAST_GROUP_TOKENS = 704, 104
_NORM_WARPS = 16
_SHORT_BLOCK = 512  # tokens


def _warps_for(elements: int, per_thread: int) -> int:
    return min(max(elements // (32 * per_thread), 1), 16)


def _norm_of(call: Call) -> dict[str, object]:
    return {"EPSILON": call.attributes.get("epsilon", 0), "NORM": call.attributes.get("norm", "layer")}


def may_group(batch: Expr, sequence: Expr) -> Expr:
    """Whether Pack works out the groups. No kernel would use those of few tokens, or half-empty ones."""
    filled = Expr.of(GROUP_TOKENS) // sequence.max(1) * sequence
    return (filled > _LEAST_GROUP_TOKENS - 1) & (batch * sequence > FEWEST_GROUPED_ROWS)


def positions_in(layout: Buffer, batch: Size, sequence: Size) -> Buffer:
    """The part that lists each packed row's position."""
    return replace(layout, shape=(batch, sequence), offset=replace(layout, shape=(batch, layout.shape[1])).end)


def pack(call: Call) -> list[Launch]:
    """A short request does not pay for a block as long as the engine's longest."""
    sequence, block = Expr.of(call.inputs["mask"].shape[1]), next_power_of_two(max(call.max_sequence, 32))
    if block <= _SHORT_BLOCK:
        return _pack_within(call, block)
    short, long = _pack_within(call, _SHORT_BLOCK), _pack_within(call, block)
    return [*only(sequence <= _SHORT_BLOCK, short), *only(sequence > _SHORT_BLOCK, long)]


def _pack_within(call: Call, block: int) -> list[Launch]:
    batch, sequence = map(Expr.of, call.inputs["mask"].shape)
    common = {"layout": call.y, "batch": batch, "sequence": sequence}
    grouped, most = may_group(batch, sequence), max(_MOST_MEASURED // block, 1)
    at_once = (batch <= most) & ~grouped
    positions = positions_in(call.y, batch, sequence) if call.attributes["lists_positions"] else None

    def measure(count: int, when: Expr) -> Launch:
        keep = "first" if call.attributes["keep_first"] else call.attributes["keep_chosen"]
        sizes = {"KEEP": keep, "PADDING_ID": call.attributes["padding_id"], "SEQUENCES": count, "BLOCK": block}
        arguments = {**common, **call.buffers("mask", "input_ids"), "positions": positions, **sizes}
        warps = _warps_for(count * block, 8)
        return Launch("common.packing.measure", batch.ceil_div(count), arguments, warps, when=when)

    stacks = [
        Launch("common.packing.stack", Expr.of(1), {**common, "RUNS": 4, "GROUPED": wanted}, when=when)
        for wanted, when in ((True, grouped), (False, ~grouped))
    ]
    if positions:
        listing = {"layout": call.y, "positions": positions, "sequence": sequence, "TOKENS": _SHORT_BLOCK}
        stacks.append(Launch("common.packing.list_positions", batch * sequence.ceil_div(_SHORT_BLOCK), listing))
    together = at_once & (batch > 1)
    return [measure(1, ~together), measure(most, together), *only(~at_once, stacks)]


def unpack(call: Call) -> list[Launch]:
    """Also for SpanLogits, which takes one column."""
    x, finishes = call.inputs["x"], "gamma" in call.inputs
    batch, sequence = map(Expr.of, x.shape[:2] if "layout" in call.inputs else (1, x.rows))
    columns = 1 if "column" in call.attributes else call.y.width
    block = next_power_of_two(columns if finishes else min(columns, 1024))
    tokens = max(1024 // block, 1) if finishes else min(2048 // block, 128)
    arguments = {
        **call.buffers("x", "gamma", "beta", "layout"),
        "y": call.y,
        "sequence": sequence,
        "WIDTH": x.width,
        "FIRST_COLUMN": call.attributes.get("column", 0),
        "COLUMNS": columns,
        "FILL": call.attributes.get("fill", 0),
        **_norm_of(call),
        "TOKENS": tokens,
        "BLOCK": block,
    }
    return [
        Launch("common.unpacking.unpack", batch * sequence.ceil_div(tokens), arguments, _warps_for(tokens * block, 16))
    ]


def embedding(call: Call) -> list[Launch]:
    batch, sequence = map(Expr.of, call.inputs["input_ids"].shape)
    block = next_power_of_two(call.y.width)
    tokens = max(1024 // block, 1)

    def stride_of(role: str) -> Expr:
        """Zero where one row of ids serves the whole batch."""
        return sequence * (Expr.of(call.inputs[role].shape[0]) > 1) if role in call.inputs else Expr.of(0)

    def entries_of(role: str) -> object:
        return call.inputs[role].shape[0] if role in call.inputs else 0

    arguments = {
        **call.buffers("input_ids", "token_type_ids", "position_ids", "gamma", "beta", "layout"),
        **call.buffers("word_embeddings", "position_embeddings", "token_type_embeddings"),
        "y": call.y,
        "copy": call.copy,
        "y_scale": call.scale_for(call.copy),
        "sequence": sequence,
        "type_stride": stride_of("token_type_ids"),
        "position_stride": stride_of("position_ids"),
        "WORDS": entries_of("word_embeddings"),
        "POSITIONS": entries_of("position_embeddings"),
        "TYPES": entries_of("token_type_embeddings"),
        "WIDTH": call.y.width,
        "POSITIONS_FROM": call.attributes["positions"],
        "OFFSET": call.attributes["position_offset"],
        **_norm_of(call),
        "WORD_SCALE": call.attributes["word_scale"],
        "TOKENS": tokens,
        "BLOCK": block,
    }
    return [
        Launch("common.embedding.embed", batch * sequence.ceil_div(tokens), arguments, _warps_for(tokens * block, 16))
    ]


def _by_rows(call: Call, kernel: str, arguments: dict[str, object]) -> list[Launch]:
    rows, block = call.y.rows, next_power_of_two(call.y.width)
    common = {"y": call.y, "rows": rows, "WIDTH": call.y.width, "BLOCK": block}
    # Few rows are done soonest without a look at how many of them are real.
    few = Launch(kernel, rows, {**arguments, **common, "layout": None, "ROWS": 1}, _warps_for(block, 8))
    if call.max_rows <= _FEW_ROWS:
        return [few]
    each = max(2048 // block, 1)
    given = {**arguments, **common, **call.buffers("layout"), "ROWS": each}
    many = Launch(kernel, rows.ceil_div(each), given, _warps_for(each * block, 32), when=rows > _FEW_ROWS)
    return [*only(rows <= _FEW_ROWS, [few]), many]


def norm(call: Call) -> list[Launch]:
    """Of x, or of its sum with a skip."""
    arguments = {**call.buffers("x", "skip", "gamma", "beta"), **_norm_of(call), "y_scale": call.scale_for(call.y)}
    few, *many = _by_rows(call, "common.norm.skip_layer_norm", arguments)
    # A warp to a row needs no barriers. So many warps fill a multiprocessor, and each takes row after row.
    block = next_power_of_two(call.y.width)
    rows, warps = max(1024 // block, 1), _warps_for(block, 32)
    grid = call.y.rows.ceil_div(rows).min(PROCESSORS * (_NORM_WARPS // warps))
    return [few, *(replace(each, grid=grid, warps=warps, arguments={**each.arguments, "ROWS": rows}) for each in many)]


def residual(call: Call) -> list[Launch]:
    """With statistics, in as many slots as their readers expect for the number of rows."""
    arguments = {
        **call.buffers("x", "gamma", "beta", "skip"),
        **_norm_of(call),
        "y_statistics": call.statistics.get("y"),
        "SUM_SCALE": call.attributes.get("sum_scale", 1.0),
        "SKIP_SCALE": call.attributes.get("skip_scale", 1.0),
        "CENTRES": call.centres_sum,
    }
    if "y" not in call.statistics:
        return _by_rows(call, "common.norm.residual", {**arguments, "SLOTS": 0})
    rows, launches = call.y.rows, []
    for (after, most), slots in SLOTS.items():
        if after < call.max_rows:
            served = replace(call, max_rows=min(most, call.max_rows))
            variants = _by_rows(served, "common.norm.residual", {**arguments, "SLOTS": slots})
            launches += only((rows > after) & (rows <= most), variants[after >= _FEW_ROWS :])
    return launches


def add_skip(call: Call, product: Buffer, parts: int, slots: int) -> list[Launch]:
    statistics = {"y_statistics": call.statistics["y"], "SLOTS": slots, "CENTRES": call.centres_sum}
    statistics |= {"EPSILON": call.attributes["epsilon"], "SKIP_SCALE": call.attributes["skip_scale"]}
    operands = {"x": product, "skip": call.inputs["skip"], "gamma": call.inputs.get("skip_gamma")}
    operands |= {"copy": call.copy, "y_scale": call.scale_for(call.copy)}
    return _by_rows(call, "common.statistics.add_skip", {**operands, **statistics, "SPLIT_K": parts})


def pool(call: Call) -> list[Launch]:
    batch, sequence = map(Expr.of, call.inputs["x"].shape[:2])
    mode = call.attributes["mode"]
    one_token = mode in ("first", "first_real", "last_real", *CHOICES)
    sizes = {
        "WIDTH": call.y.width,
        "MODE": mode,
        "ONE_TOKEN": one_token,
        "PADDING_ID": call.attributes["padding_id"],
        "REACH_BACK": call.attributes.get("reach_back"),
        "REACH_AHEAD": call.attributes.get("reach_ahead"),
        "SPREADS_NAN": bool(call.attributes.get("spreads_nan")),
    }
    arguments = {**call.buffers("x", "mask", "input_ids", "layout"), "y": call.y, "sequence": sequence, **sizes}

    def launch(tokens: int, columns: int) -> Launch:
        grid = batch * Expr.of(call.y.width).ceil_div(columns)
        return Launch("common.pooling.pool", grid, {**arguments, "TOKENS": tokens, "BLOCK": columns})

    if one_token:
        return [launch(32, 1024)]
    # Few sequences take more blocks, each with fewer steps.
    wide, tall = launch(32, 128), launch(256, 16)
    is_tall = (wide.grid <= PROCESSORS) & (sequence > 32)
    return [replace(wide, when=~is_tall), replace(tall, when=is_tall)]


def neighbours(call: Call) -> list[Launch]:
    x = call.inputs["x"]
    (batch, sequence), block = map(Expr.of, x.shape[:2]), next_power_of_two(x.width)
    sizes = {"WIDTH": x.width, "REACH": call.attributes["reach"], "TOKENS": max(4096 // block, 1), "BLOCK": block}
    arguments = {**call.buffers("x", "mask", "layout"), "y": call.y, "sequence": sequence, **sizes}
    return [Launch("common.neighbours.gather", batch * sequence.ceil_div(sizes["TOKENS"]), arguments)]


def fc_max_pool(call: Call) -> list[Launch]:
    x, width = call.inputs["x"], call.y.width
    batch, sequence = map(Expr.of, x.shape[:2])
    tile_n, tile_k = (128, 64) if x.dtype.itemsize == 2 else (64, 32)
    arguments = {
        **call.buffers("x", "kernel", "bias", "mask", "layout"),
        **{"y": call.y, "batch": batch, "sequence": sequence, "N": width, "K": x.width},
        **{"ACTIVATION": call.attributes["activation"], "TILE_N": tile_n, "TILE_K": tile_k},
    }
    grid = batch * Expr.of(width).ceil_div(tile_n)
    return [
        Launch("portable.max_pooling.gemm_max", grid, {**arguments, "TOKENS": tokens}, 4, 3, when=when)
        for tokens, when in ((32, sequence <= 64), (tile_n, sequence > 64))
    ]


def spread_nan(call: Call) -> list[Launch]:
    """After the launches of a plugin that gives a result for each token."""
    batch, sequence = map(Expr.of, call.y.shape[:2])
    width = call.y.width if len(call.y.shape) > 2 else 1
    return [Launch("common.spreading.spread_nan", batch, {"y": call.y, "sequence": sequence, "WIDTH": width})]


def normalize(call: Call) -> list[Launch]:
    block = next_power_of_two(call.y.width)
    sizes = {"WIDTH": call.y.width, "EPSILON": call.attributes["epsilon"], "BLOCK": block}
    return [
        Launch("common.norm.normalize", call.y.rows, {**call.buffers("x"), "y": call.y, **sizes}, _warps_for(block, 16))
    ]
