"""`fxsum profile`: a report with the times of a real run, on random weights."""

from __future__ import annotations

from argparse import Namespace

from fxsum.cli.jobs import summary
from fxsum.cli.outputs import Result
from fxsum.cli.sources import Sources
from fxsum.cli.streams import Backstage


def run(given: Namespace, sources: Sources, stage: Backstage) -> Result:
    return summary.run(given, sources, stage, sources.profile)
