"""The `aro` command. Each command imports what it needs when it runs, so that help is instant."""

import signal
from typing import Any

import click

from aro_cluster import __version__
from aro_cluster.cli import data, demo, doctor, enhance, results, search, train, weights
from aro_cluster.display.output import printable
from aro_datasets.errors import AroError


class _Aro(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # End as cleanly as on Ctrl-C.
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # Click ends quietly when the reader has gone.
        except (AroError, OSError, MemoryError) as error:
            raise click.ClickException(printable(str(error))) from error
        except KeyboardInterrupt:
            ctx.exit(130)
        finally:
            signal.signal(signal.SIGTERM, previous)


@click.group(cls=_Aro, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="aro")
def main() -> None:
    """Find the hyperparameters that train the best object detector on your images.

    \b
    Example:
      aro search --data my-dataset --out runs/first
      aro export runs/first -o best.yaml
      aro train --data my-dataset --hyp best.yaml --out runs/final
    """


for command in (
    demo.demo,
    data.data,
    search.search,
    search.submit,
    search.resume,
    results.status,
    results.logs,
    results.stop,
    results.report,
    results.export,
    train.train,
    weights.evaluate,
    weights.predict,
    weights.convert,
    enhance.enhance,
    doctor.doctor,
):
    main.add_command(command)
