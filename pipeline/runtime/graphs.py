"""CUDA graphs, and which shapes earn one."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable

from cuda.bindings import driver

from pipeline.plugins.native import host
from pipeline.runtime.cuda import Device, checked, seconds

CAPACITY = 256
# Building a graph costs as much as several plain runs, so a shape must come back before it gets one.
_SIGHTINGS_WITH_ROOM, _SIGHTINGS_TO_EVICT = 8, 128
_MAX_COUNTED = 16384


class Graph:
    """The kernels that `enqueue` launches through the library, to be replayed on any stream.

    It is built node by node. While a stream is being captured, another thread that synchronises the device fails.
    """

    def __init__(self, device: Device, library: host.Library, enqueue: Callable[[int], None]) -> None:
        self._device, graph = device, checked(driver.cuGraphCreate(0))
        try:
            with library.launching_into(int(graph)):
                enqueue(0)
            self._handle = device.own(self, driver.cuGraphExecDestroy, checked(driver.cuGraphInstantiate(graph, 0)))
        finally:
            driver.cuGraphDestroy(graph)

    def launch(self, stream: int) -> None:
        checked(driver.cuGraphLaunch(self._handle, stream))

    def seconds(self, stream: int) -> float:
        """One replay's time. Another goes first, so that the GPU is not waiting for the host."""
        self.launch(stream)
        return seconds(self._device, lambda: self.launch(stream), stream)


class GraphCache[Built]:
    """Keeps the graphs of the most recently used shapes."""

    def __init__(self) -> None:
        self._kept: OrderedDict[Hashable, Built] = OrderedDict()
        self._sightings: Counter[Hashable] = Counter()

    def get(self, shapes: Hashable, build: Callable[[], Built]) -> Built | None:
        """None means that this run goes without a graph."""
        if (found := self._kept.get(shapes)) is not None:
            self._kept.move_to_end(shapes)
            return found
        if len(self._sightings) >= _MAX_COUNTED:
            self._sightings.clear()
        self._sightings[shapes] += 1
        full = len(self._kept) >= CAPACITY
        if self._sightings[shapes] < (_SIGHTINGS_TO_EVICT if full else _SIGHTINGS_WITH_ROOM):
            return None
        if full:
            self._kept.popitem(last=False)
            self._sightings.clear()
        self._kept[shapes] = build()
        return self._kept[shapes]
