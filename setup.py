"""Builds shardkv, compiling the modules on a command's path with mypyc."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

if sys.platform != "linux":
    sys.exit("shardkv needs Linux. Elsewhere, run the image that deploy/Dockerfile builds.")

COMPILED = {
    "protocol": "*",
    "store": "**/*",
    "acl": "*",
    "formats": "**/*",
    "scripting": "**/*",
    "engine": "**/*",
    # admin/ and scripts/functions.py run in the supervisor, and stay interpreted.
    "commands": "common/* connection/* hashes/* keys/* lists/* pubsub/* scripts/scripts sets/*"
    " streams/* strings/* zsets/*",
    "persistence": "aof replay replay_scripts",
    "replication": "*",
    "ipc": "framing link scoreboard",
    "net": "client_memory client_socket connection connection_state connection_table event_loop"
    " links output_buffer peer_stats poller replicator_link supervisor_link tenant_buffers",
    "proxy": "acceptor connection event_order load_shedding proxy replicated_messages tls"
    " topics worker_links",
    "worker": "applier connections control_queue direct_links feeds lent_trackers log_membership"
    " log_writer peers proxy_link replica_waits replication status worker",
}
# What the replicator's turns run, in supervisor/.
COMPILED_IN_SUPERVISOR = {
    "replicator": "acknowledger dispatcher history intake lanes master_socket pace peers replica"
    " stream turns waits wakeup",
}
# What every command runs through shares a C unit with mypyc's runtime, so that it can be inlined.
CORE = {
    "protocol": "compare headers numbers parser reply",
    "store": "database execution_context journal prefetch value",
    "store/types": "packed zset/scored_range",
    "store/table": "bucket hashing resizing slots table",
    "engine": "call command dispatch read_ahead scheduler stats/counters stats/histogram",
    "commands": "strings/strings",
    "net": "client_socket connection connection_state connection_table",
}
# Nearly half of the generated code reports errors. Marked cold, it stays out of the hot paths.
PRELUDE = '#include "CPy.h"\n' + "".join(
    f"extern __typeof__({name}) {name} __attribute__((cold));\n"
    for name in (
        "CPy_AddTraceback",
        "CPy_TypeErrorTraceback",
        "CPy_TypeError",
        "CPy_AttributeError",
        "CPy_DecRef",
        "CPy_XDecRef",
        "PyErr_SetString",
    )
)
MODULES_PER_UNIT = 12
CORES = len(os.sched_getaffinity(0))
COMPILER = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))


def wants_compiling() -> bool:
    # An editable install would go on running a stale extension after an edit.
    building_a_wheel = "bdist_wheel" in sys.argv or "build_ext" in sys.argv
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    allowed = os.environ.get("SHARDKV_COMPILE") != "no"
    return building_a_wheel and allowed and has_headers and shutil.which(COMPILER[0]) is not None


def modules(selection: dict[str, str], root: Path = Path("shardkv")) -> list[Path]:
    """A name that matches nothing is an error, or a renamed module would silently run slowly."""
    found = []
    for package, names in selection.items():
        for name in names.split():
            paths = sorted(Path(root, package).glob(f"{name}.py"))
            paths = [path for path in paths if path.stem != "__init__"]
            if not paths:
                sys.exit(f"setup.py names {root}/{package}/{name}.py, which matches no module.")
            found += paths
    return found


def supervisor_by_its_name() -> Path:
    """mypyc names a module after its folders, and supervisor/ is installed under another name."""
    link = Path("build", "names", "shardkv_supervisor")
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(Path("..", "..", "supervisor"))
    return link


def extensions() -> list[Extension]:
    from mypyc.build import mypycify

    options = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent"]
    paths = modules(COMPILED) + modules(COMPILED_IN_SUPERVISOR, supervisor_by_its_name())
    library, *shims = mypycify(
        options + [str(path) for path in paths],
        opt_level=os.environ.get("SHARDKV_OPT", "2"),
        debug_level="0",
        multi_file=True,
        group_name="shardkv.native",
    )
    library.depends += library.sources
    library.sources = join_into_units([Path(source) for source in library.sources])
    library.include_dirs.append("build/shardkv")
    # Warnings about generated code only cost time, and some compiler will always have a new one.
    library.extra_compile_args = [
        *library.extra_compile_args,
        "-w",
        "-fno-plt",
        "-ftree-vectorize",
        "-finline-limit=200",
    ]
    # Inlining across units saves up to a tenth of a command. Clang would need a linker plugin.
    if "Free Software Foundation" in subprocess.check_output([*COMPILER, "--version"], text=True):
        # gcc takes each check for an error to fail one time in ten. After a few dozen it would
        # think the rest of a function too rarely reached to be worth inlining into.
        library.extra_compile_args += ["-flto", "--param=builtin-expect-probability=100"]
        library.extra_link_args = [*library.extra_link_args, f"-flto={CORES}", "-w"]
    return [library, *shims]


def join_into_units(sources: list[Path]) -> list[str]:
    """One C file would take minutes on one core, and one a module would reread huge headers."""
    core_names = {"__native_" + "___".join(path.with_suffix("").parts) for path in modules(CORE)}
    generated = [path for path in sources if path.stem.startswith("__native_shardkv")]
    runtime = [path for path in sources if path.stem.endswith("_ops")]
    core = [path for path in generated if path.stem in core_names]
    rest = [path for path in generated if path not in core]
    groups = [rest[at : at + MODULES_PER_UNIT] for at in range(0, len(rest), MODULES_PER_UNIT)]
    units = []
    for number, group in enumerate([core + runtime, *groups]):
        unit = Path("build", f"unit_{number}.c")
        unit.write_text(PRELUDE + "".join(f'#include "{path.resolve()}"\n' for path in group))
        units.append(str(unit))
    return units + [str(path) for path in sources if path not in generated + runtime]


class BuildOnAllCores(build_ext):
    def build_extensions(self) -> None:
        compile_files = self.compiler.compile

        def compile_each(sources: list[str], **options: object) -> list[str]:
            results = pool.map(lambda source: compile_files([source], **options), sources)
            return [built for objects in results for built in objects]

        self.compiler.compile = compile_each
        self.parallel = CORES
        with ThreadPoolExecutor(CORES) as pool:
            super().build_extensions()


for stray in set(modules(CORE)) - set(modules(COMPILED)):
    sys.exit(f"setup.py has {stray} in CORE but not in COMPILED.")

if "bdist_wheel" in sys.argv:
    for leftovers in Path("build").glob("lib*"):
        shutil.rmtree(leftovers)  # a module that has since been removed would be shipped

setup(
    packages=[
        *find_packages(include=["shardkv", "shardkv.*"]),
        "shardkv_supervisor",
        *(f"shardkv_supervisor.{name}" for name in find_packages("supervisor")),
    ],
    # PyPI's supervisord owns the import name `supervisor`.
    package_dir={"shardkv": "shardkv", "shardkv_supervisor": "supervisor"},
    package_data={"": ["*.lua", "lua/*.lua", "py.typed"]},
    ext_modules=extensions() if wants_compiling() else [],
    cmdclass={"build_ext": BuildOnAllCores},
)
