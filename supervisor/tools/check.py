"""`shardkv check`: verifies an RDB file or a data directory, and with --repair mends the latter."""

import argparse
import logging
import stat
import sys
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from shardkv.engine.registry import load_commands
from shardkv.persistence.files import OUT_OF_MEMORY, FileError, describe
from shardkv_supervisor.errors import FatalError
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.manifest import NewerFormatError
from shardkv_supervisor.tools.check_rdb import check_rdb
from shardkv_supervisor.tools.offline_load import Examiner
from shardkv_supervisor.tools.repair import repair


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="shardkv check",
        description="Verifies a backup, or a stopped server's data. Exits with 1 if it is damaged.",
    )
    parser.add_argument("path", type=Path, metavar="FILE|DIR")
    parser.add_argument(
        "--repair", action="store_true", help="keep what is sound, and set the old files aside"
    )
    options = parser.parse_args(arguments)
    path = options.path.absolute()
    try:
        mode = path.stat().st_mode
    except OSError as error:
        sys.exit(f"shardkv: {describe(error)}")
    is_file = stat.S_ISREG(mode)
    if is_file and options.repair:
        parser.error(f"--repair mends a data directory, and {options.path} is a file")
    if not is_file and not stat.S_ISDIR(mode):
        sys.exit(f"shardkv: {path} is neither a regular file nor a directory")
    load_commands()
    logging.getLogger("shardkv").addHandler(logging.NullHandler())
    try:
        if is_file:
            with _progress_bars() as bars:
                is_sound = check_rdb(options.path, bars)
        else:
            with DataDirectory.locked(path, as_found=True) as directory:
                is_sound = _check(directory, options.repair)
    except MemoryError:
        sys.exit(
            f"shardkv: {OUT_OF_MEMORY}, which is no sign of damage. The data set is as it was."
            f" Run this again with room for the largest {'db' if is_file else 'shard'}."
        )
    except (OSError, FileError, FatalError) as error:
        sys.exit(f"shardkv: {describe(error)}")
    if not is_sound:
        sys.exit(1)


def _progress_bars() -> Progress:
    console = Console(stderr=True)
    return Progress(
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=sys.stdout.isatty(),
    )


def _check(directory: DataDirectory, repairs: bool) -> bool:
    with _progress_bars() as bars:
        has_manifest = _read_manifest(directory)
        manifest = directory.manifest
        total = sum(directory.size_of(n, manifest.names(n)) for n in range(manifest.workers))
        bar = bars.add_task("Checking", total=total)
        examiner = Examiner(directory, lambda count: bars.advance(bar, count))
        verdicts = [_check_shard(examiner, shard) for shard in range(manifest.workers)]
        if has_manifest and all(verdicts):
            print(f"{directory.path} is sound.")
            return True
        if repairs:
            bars.reset(bar, description="Repairing")
            repair(examiner, has_manifest)
        else:
            print(
                f"{directory.path} is damaged. Nothing was changed. `shardkv check --repair` keeps"
                " what is sound and sets the rest aside."
            )
        return repairs


def _read_manifest(directory: DataDirectory) -> bool:
    try:
        found = directory.read_manifest()
        directory.manifest = directory.manifest.as_saved()
    except FatalError as refusal:
        if isinstance(refusal.__cause__, NewerFormatError):
            raise
        print(f"{directory.manifest_path}: {refusal.__cause__ or 'the file is missing'}")
        return False
    if not found or directory.manifest.importing:
        raise FatalError(f"{directory.path} holds no shardkv data set")
    return True


def _check_shard(examiner: Examiner, shard: int) -> bool:
    manifest = examiner.directory.manifest
    spare_damage = None
    if manifest.snapshot is not None and manifest.snapshot != manifest.start(shard):
        spare_damage = examiner.file(shard, manifest.snapshot).damage
    finding = examiner.shard(shard)
    print(finding.damage or f"shard-{shard}: {sum(finding.loaded.keys.values()):,} keys")
    for path, size in finding.loaded.truncate_to.items():
        print(f"{path}: an unfinished write follows byte {size}; the next start drops it")
    if spare_damage:
        print(f"{spare_damage} (a start does not need this file)")
    return not finding.damage and not spare_damage
