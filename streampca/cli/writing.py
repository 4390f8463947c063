"""The commands that write tables: transform and reconstruct."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from streampca.cli.console import Console, resident_memory
from streampca.errors import listed
from streampca.jobs import apply
from streampca.jobs.plan import Budget
from streampca.model import Model
from streampca.outputs import target
from streampca.outputs.formats import Shape
from streampca.settings import Reading, Running
from streampca.sources.base import Source
from streampca.sources.discover import open_sources
from streampca.store.generations import Store
from streampca.store.snapshot import Record

_WRITER_BYTES = 80 << 20  # a Parquet row group as it gathers and is encoded, and pandas, which pyarrow may load


def transform(options: Namespace, settings: Mapping[str, Any]) -> None:
    _write(options, settings, lambda record, model, _: apply.scoring(record, model, Reading.pick(settings)))


def reconstruct(options: Namespace, settings: Mapping[str, Any]) -> None:
    _write(options, settings, lambda record, model, sources: apply.reconstruction(record, model, sources[0]))


def _write(
    options: Namespace,
    settings: Mapping[str, Any],
    make: Callable[[Record, Model, Sequence[Source]], apply.Mapping],
) -> None:
    console, running = Console(), Running.pick(settings)
    record, model = Store(options.model).load_model(newest=running.partial, unfinished=running.partial)
    sources = open_sources(options.sources, console.say)
    target.check(options.output, [options.model, *(source.location for source in sources if source.location)])
    mapping = make(record, model, sources)
    dtype = apply.bind(mapping, sources)
    shape = Shape.of((source.label_schema for source in sources), mapping.gives, dtype)
    if labels := shape.labels.names:
        if not target.keeps_labels(options.output):
            console.say(f"{options.output} holds only numbers, so it lacks the labels {listed(labels)}.")
        elif new := [name for name in labels if name not in record.labels]:
            console.say(f"Not in the model, so passed on as labels: {listed(new)}.")
    budget = Budget(running, resident_memory() + _WRITER_BYTES)
    target.write(options.output, shape, apply.apply(mapping, sources, dtype, budget, console))
