"""Arguments and exit codes. Each command imports what it needs, so that none waits for torch."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import os
import sys
from collections.abc import Callable, Sequence

from hf_safe_save import __version__
from hf_safe_save.cli import render
from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code, Report, errors_in, printable

SOUND, DAMAGED, COULD_NOT_CHECK = 0, 1, 2
_INTERRUPTED = 130
_SERVERS = ("vllm", "llama.cpp")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # DeepSpeed's launcher puts this first. LOCAL_RANK in the environment says the same.
    if words and words[0].startswith(("--local_rank=", "--local-rank=")):
        del words[0]
    if words[:1] == ["llamafactory"]:
        return _llamafactory(words[1:])
    if words[:1] == ["run"]:
        from hf_safe_save.cli.run import main as run

        return run(words[1:])
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.errors == "strict":
            # A tensor's name may have characters that the terminal's encoding lacks.
            stream.reconfigure(errors="backslashreplace")
    arguments = _parser().parse_args(words)
    try:
        code: int = arguments.run(arguments)
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain once more when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return COULD_NOT_CHECK
    except (SafeSaveError, OSError) as error:
        _complain(error)
        return COULD_NOT_CHECK
    except MemoryError:
        _complain(MemoryError("There is not enough memory."))
        return COULD_NOT_CHECK
    except KeyboardInterrupt:
        return _INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hf-safe-save", description="Check and rescue PEFT adapters.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    verify = commands.add_parser(
        "verify",
        help="say what is wrong with an adapter, a checkpoint or a run",
        description="Says what is wrong with saved adapters. Never writes.",
        epilog="Exit status: 0 sound, 1 damaged, 2 could not check.",
    )
    verify.add_argument(
        "paths", nargs="+", metavar="PATH", help="an adapter, a checkpoint or a run: a path, URL or Hub id"
    )
    verify.add_argument(
        "--base", metavar="MODEL", help="also check against this model's config (folder or Hub id)"
    )
    verify.add_argument(
        "--for", dest="server", choices=_SERVERS, help="say what export would change for this server"
    )
    verify.add_argument(
        "--run",
        dest="runs",
        action="store_true",
        help="load it, and compare its outputs with those recorded when training ended",
    )
    verify.add_argument("--url", help="compare the outputs of the vLLM or llama.cpp server at this address")
    verify.add_argument("--model", metavar="NAME", help="with --url: which of the server's models to ask")
    verify.add_argument("--strict", action="store_true", help="exit 1 on warnings too")
    verify.add_argument(
        "--resumable", action="store_true", help="exit 1 too if training cannot resume from it"
    )
    verify.set_defaults(run=_verify)

    repair = commands.add_parser(
        "repair",
        help="rebuild an adapter from wherever its weights still are",
        description="Rebuilds an adapter in a new folder, and verifies it. Never changes PATH.",
        epilog="Exit status: 0 rebuilt and verified, 1 nothing to rebuild from, 2 could not try.",
    )
    repair.add_argument("path", metavar="PATH", help="an adapter's file or folder, or a checkpoint")
    repair.add_argument("--output", "-o", required=True, metavar="DIR", help="a new or empty folder")
    repair.add_argument("--config", metavar="FILE", help="the adapter_config.json that training used")
    repair.set_defaults(run=_repair)

    listing = commands.add_parser(
        "list",
        help="show the checkpoints of a run",
        description="Shows each checkpoint's step, state, size, time, loss and metric. Reads no tensors.",
        epilog="Exit status: 0, or 2 if the run cannot be listed.",
    )
    listing.add_argument("path", metavar="RUN", help="an output_dir, or a mirror's URL")
    listing.set_defaults(run=_list)
    merge = commands.add_parser(
        "merge",
        help="merge an adapter into its base model, in little memory",
        description="Verifies an adapter and its base, and merges them in a new folder. Changes neither.",
        epilog="Exit status: 0 merged and read back, 1 refused, 2 could not check or write.",
    )
    merge.add_argument(
        "--dtype", choices=["bfloat16", "float16", "float32"], help="of the weights; by default the base's"
    )
    merge.add_argument(
        "--original-base",
        action="store_true",
        help="after QLoRA, merge into the unquantized base: another model, which may score better",
    )
    merge.set_defaults(run=_merge)
    export = commands.add_parser(
        "export",
        help="write an adapter as the plain LoRA that a server takes",
        description="Verifies an adapter, and writes it in a new folder so that a server computes the model "
        "that was trained. Prints the commands that serve it. Never changes ADAPTER.",
        epilog="Exit status: 0 exported, 1 refused, 2 could not check or write.",
    )
    export.add_argument("--for", dest="server", choices=_SERVERS, required=True, help="the server")
    export.set_defaults(run=_export)
    for command in (merge, export):
        command.add_argument("adapter", metavar="ADAPTER", help="an adapter's or a run's folder, or a Hub id")
        command.add_argument("--output", "-o", required=True, metavar="DIR", help="a new or empty folder")
        command.add_argument("--base", metavar="MODEL", help="folder or Hub id; by default the adapter's own")
    for command in (verify, repair, merge, export, listing):
        command.add_argument("--json", action="store_true", help="print one JSON document")

    latest = commands.add_parser(
        "latest",
        help="print the newest checkpoint that can be resumed",
        description="Prints the path of the newest checkpoint that can be resumed, and nothing else.",
        epilog="Exit status: 0, or 1 if there is none.",
    )
    latest.add_argument("output_dir", metavar="OUTPUT_DIR", help="a folder, or a mirror's URL")
    latest.set_defaults(run=_latest)
    commands.add_parser("run", help="protect every Trainer that a command starts: [OPTIONS] -- COMMAND...")
    commands.add_parser(
        "llamafactory", help="run LLaMA-Factory with protection: train CONFIG.yaml [key=value ...]"
    )
    return parser


def _verify(arguments: argparse.Namespace) -> int:
    from hf_safe_save.verification.verify import verify_with_progress

    if arguments.model is not None and arguments.url is None:
        raise fail(Code.BAD_ARGUMENT, "--model names one of a server's models, so it needs --url.")
    reports = []
    for path in arguments.paths:
        # Libraries that `--base` imports print to standard output, which is the report's.
        with render.progress_bar("Checking") as begin, contextlib.redirect_stdout(sys.stderr):
            report = verify_with_progress(path, arguments.base, arguments.server, begin)
            if arguments.runs or arguments.url is not None:
                from hf_safe_save.serving.proving import prove

                report = prove(report, path, arguments.base, arguments.runs, arguments.url, arguments.model)
            reports.append(report)
    code = max(_exit_code(report, strict=arguments.strict) for report in reports)
    unresumable = [report for report in reports if arguments.resumable and not _can_be_resumed(report)]
    code = max(code, DAMAGED if unresumable else SOUND)
    if arguments.json:
        render.print_json("verify", reports, code)
    else:
        render.print_verified(reports)
    for report in unresumable:
        if render.status_of(report) != "unchecked":
            print(f"{printable(report.path)} has no checkpoint that can be resumed.", file=sys.stderr)
    return code


def _can_be_resumed(report: Report) -> bool:
    """A run needs only one such checkpoint, since people delete the optimizer state of older ones."""
    runs: dict[str, list[bool]] = {}
    for part in report.parts:
        if part.resumable is not None:
            runs.setdefault(os.path.dirname(part.path), []).append(part.resumable)
    return bool(runs) and all(map(any, runs.values())) if report.resumable is None else report.resumable


def _exit_code(report: Report, *, strict: bool) -> int:
    if report.ok:
        return DAMAGED if strict and render.count_warnings(report) else SOUND
    return DAMAGED if render.status_of(report) == "damaged" else COULD_NOT_CHECK


def _repair(arguments: argparse.Namespace) -> int:
    from hf_safe_save.recovery.repair import repair_with_progress

    with render.progress_bar("Reading") as begin:
        report = repair_with_progress(arguments.path, arguments.output, arguments.config, begin)
    code = SOUND if report.ok else DAMAGED
    if any(finding.code is Code.OVER_LIMIT for finding in errors_in(report.findings)):
        code = COULD_NOT_CHECK
    if arguments.json:
        render.print_json("repair", [report], code)
    else:
        render.print_repaired(report)
    return code


def _merge(arguments: argparse.Namespace) -> int:
    # Some libraries print to standard output, which is the report's.
    with render.progress_bar("Merging") as begin, contextlib.redirect_stdout(sys.stderr):
        from hf_safe_save.merging.merge import merge_with_progress

        given = arguments.adapter, arguments.output, arguments.base, arguments.dtype
        report = merge_with_progress(*given, begin, original_base=arguments.original_base)
    return _shown(arguments, "merge", report, render.print_merged)


def _export(arguments: argparse.Namespace) -> int:
    with render.progress_bar("Writing the base") as begin, contextlib.redirect_stdout(sys.stderr):
        from hf_safe_save.serving.export import export_with_progress

        report = export_with_progress(
            arguments.adapter, arguments.output, arguments.server, arguments.base, begin
        )
    return _shown(arguments, "export", report, render.print_exported)


def _shown(
    arguments: argparse.Namespace, command: str, report: Report, show: Callable[[Report], None]
) -> int:
    """Prints the report, with `show` or as JSON, and gives the exit status."""
    code = _exit_code(report, strict=False)
    if arguments.json:
        render.print_json(command, [report], code)
    else:
        show(report)
    return code


def _list(arguments: argparse.Namespace) -> int:
    from hf_safe_save.cli import listing
    from hf_safe_save.verification.listing import list_run

    (listing.print_json if arguments.json else listing.print_table)(list_run(arguments.path))
    return SOUND


def _latest(arguments: argparse.Namespace) -> int:
    from hf_safe_save.storage.remote import without_secrets
    from hf_safe_save.verification.latest import find_latest

    checkpoint, skipped = find_latest(arguments.output_dir)
    if checkpoint is None:
        run = printable(without_secrets(arguments.output_dir))
        print(f"{run} has no checkpoint that a Trainer can resume.", file=sys.stderr)
        for status, reason in skipped:
            print(f"{status.path.name}: {reason}.", file=sys.stderr)
        return DAMAGED
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A script will open this path, so its bytes must come out as they are.
        sys.stdout.reconfigure(errors="surrogateescape")
    print(checkpoint)
    return SOUND


def _llamafactory(words: list[str]) -> int:
    try:
        try:
            integration = importlib.import_module("hf_safe_save.cli.llamafactory")
        except ImportError as error:
            raise fail(Code.UNSUPPORTED_SETUP, f"LLaMA-Factory cannot be imported: {error}.") from None
        code: int = integration.main(words)
        return code
    except SafeSaveError as error:
        _complain(error)
        return 1


def _complain(error: Exception) -> None:
    print("hf-safe-save: " + "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
