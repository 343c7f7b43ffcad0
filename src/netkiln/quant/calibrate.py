"""Calibration: one pass over the samples, then trials of the int8 model on a few that were kept."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from netkiln.api.compiling import compile
from netkiln.base.dtypes import Array
from netkiln.base.errors import InputError
from netkiln.base.lazy import cached_property
from netkiln.formats.calibration import Calibration, Layer, rounded
from netkiln.ir import Graph, Value
from netkiln.passes import optimise
from netkiln.quant.agreement import Agreement, Comparison
from netkiln.quant.apply import convert
from netkiln.quant.balance import choose_channel_scales
from netkiln.quant.harm import Judge
from netkiln.quant.planning import ENOUGH_ROWS, Source, plan_table
from netkiln.quant.probe import Probe, Sample, Samples, labelled
from netkiln.quant.ranges import METHODS
from netkiln.quant.results import find_results
from netkiln.quant.sites import Site, find_sites
from netkiln.quant.statistics import Moments, Reservoir
from netkiln.quant.switched import SwitchedModel

OnProgress: TypeAlias = Callable[[str], None]

MOST_HARM = 0.14  # which is a cosine of 0.99
_OPENING_SAMPLES = 32  # they choose the channels' scales, which the histograms need from the start
_KEPT_SAMPLES = 32
_NOISE_SAMPLES = 8
_MARGIN = 0.8  # of the most harm: layers that are picked on the kept samples do better there than on others
HARMS_THE_OUTPUTS = "the outputs were too far off"


@dataclass(frozen=True)
class Trial:
    """A calibration, the model that it gives, and how well that did on `samples`."""

    calibration: Calibration
    graph: Graph
    samples: list[Sample]
    agreement: Mapping[str, Agreement]
    harm: float


def calibrate(graph: Graph, samples: Samples, *, method: str, on_progress: OnProgress) -> Trial:
    """Tries plans, and gives the fastest that keeps the outputs near enough.

    A sample is a dict of inputs, or a label and such a dict. `on_progress` is told what is being done, in a few words.
    """
    if not isinstance(method, str) or method not in METHODS:
        raise InputError(f"the method must be one of {', '.join(map(repr, METHODS))}, not {method!r}")
    stream = labelled(samples)
    if (first := next(stream, None)) is None:
        raise InputError("there are no samples. Calibration needs typical inputs of the model; about 100 is enough.")
    calibrator = _Calibrator(graph, method, on_progress)
    calibrator.observe(itertools.chain([first], stream))
    calibrator.measure_noise()
    for layers in calibrator.plans():
        if (trial := calibrator.attempt(layers)).harm <= MOST_HARM:
            break
    return trial


class _Calibrator:
    def __init__(self, graph: Graph, method: str, on_progress: OnProgress) -> None:
        on_progress("Compiling the float model")
        self.graph, self.method, self.on_progress = optimise(graph), method, on_progress
        self.sites = find_sites(self.graph)
        self.readers: dict[Value, list[Site]] = {}
        for site in self.sites:
            if not site.obstacle and not site.is_table:
                self.readers.setdefault(site.source, []).append(site)
        self.results = find_results(self.graph, self.sites)
        self.judged = self.graph.with_outputs(
            self.graph.outputs | {name: each.value for name, each in self.results.items()}
        )
        self.probe = Probe(self.judged, list(self.readers))
        self.sources: dict[Value, Source] = {}
        self.kept = Reservoir[Sample](_KEPT_SAMPLES)

    def observe(self, samples: Iterable[Sample]) -> None:
        checked = map(self.probe.checked, samples)
        opening = list(itertools.islice(checked, _OPENING_SAMPLES))
        self.balance(opening)
        for sample in itertools.chain(opening, checked):
            self.kept.add(sample)
            self.on_progress(f"Calibrating on sample {self.kept.seen}")
            for value, rows in self.probe.watch(sample):
                self.sources[value].observe(rows)

    def balance(self, samples: list[Sample]) -> None:
        self.on_progress("Balancing the channels")
        moments = {value: [Moments(sites[0].input_channels) for _ in samples] for value, sites in self.readers.items()}
        for position, sample in enumerate(samples):
            for value, rows in self.probe.watch(sample):
                moments[value][position].add(rows)
        for value, sites in self.readers.items():
            may_be_replaced = self.graph.uses[value] > len(sites) and any(site.is_convolution for site in sites)
            scales = choose_channel_scales(sites, moments[value], has_other_readers=may_be_replaced)
            self.sources[value] = Source(sites, scales)

    def measure_noise(self) -> None:
        self.on_progress("Measuring each layer's error")
        for source in self.sources.values():
            scale, source.zero_point = METHODS[self.method](source.histogram)
            (source.scale,) = rounded(scale)
        for position, sample in enumerate(self.kept.items):
            sources = self.sources.items()
            wanting = {value for value, each in sources if position < _NOISE_SAMPLES or each.tried_rows < ENOUGH_ROWS}
            for value, rows in self.probe.watch(sample) if wanting else ():
                if value in wanting:
                    self.sources[value].try_modes(rows)

    @cached_property
    def judge(self) -> Judge:
        return Judge(self.results, map(self.probe.outputs, self.kept.items))

    def plans(self) -> Iterator[dict[str, Layer]]:
        """From the fastest to the most exact."""
        yield (bold := self.plan(cautious=False))
        if (cautious := self.plan(cautious=True)) != bold:
            yield cautious
        yield cautious | self.most_harmful(cautious)

    def most_harmful(self, plan: dict[str, Layer]) -> dict[str, Layer]:
        """The fewest layers that must stay in float. A layer's own error does not tell what later ones make of it."""
        self.on_progress("Finding the layers that harm the outputs")
        layers = {site: plan[site.name] for site in self.sites if not plan[site.name].kept_in_float}
        model, samples = SwitchedModel(self.judged, layers, self.judge), self.kept.items
        if model.harm((), samples) > MOST_HARM:  # the outputs are random, so no choice of layers helps
            return {}
        alone = {site: model.harm([site], samples[:_NOISE_SAMPLES]) for site in layers}
        ranked = sorted(layers, key=lambda site: -alone[site])
        count = bisect.bisect_left(
            range(len(ranked)), True, key=lambda count: model.harm(ranked[count:], samples) <= _MARGIN * MOST_HARM
        )
        reasons = {
            site: f"{HARMS_THE_OUTPUTS}, and it alone moves them by {min(alone[site], 1):.1%}" for site in ranked
        }
        return {site.name: replace(layers[site], kept_in_float=reasons[site]) for site in ranked[:count]}

    def plan(self, *, cautious: bool) -> dict[str, Layer]:
        planned: dict[str, Layer] = {}
        for source in self.sources.values():
            planned |= source.plan(cautious=cautious)
        for site in self.sites:
            if site.obstacle:
                planned[site.name] = Layer(site.fingerprint, kept_in_float=site.obstacle)
            elif site.is_table:
                planned[site.name] = plan_table(site)
        return {site.name: planned[site.name] for site in self.sites}

    def attempt(self, layers: dict[str, Layer]) -> Trial:
        self.on_progress("Comparing the int8 model with the float one")
        calibration = Calibration(self.method, self.kept.seen, layers)
        graph = convert(self.graph, self.sites, calibration)
        has_scores = len(self.judged.outputs) > len(graph.outputs)
        model = compile(convert(self.judged, self.sites, calibration) if has_scores else graph)
        samples, agreement = self.kept.items, Comparison(graph.outputs)

        def run(sample: Sample) -> dict[str, Array]:
            agreement.add(self.probe.outputs(sample), found := model.run(sample.inputs))
            return found

        harm = self.judge.harm(map(run, samples))
        return Trial(calibration, graph, samples, agreement.result(), harm)
