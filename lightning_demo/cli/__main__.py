"""The command line."""

import argparse
import sys
from collections.abc import Sequence

from lightning_demo.cli import quantities
from lightning_demo.versions import VERSION


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("lightning-demo", description="Plan and check training across a slow network.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True)
    parsers = {"plan": _add_plan(commands), "doctor": _add_doctor(commands), "compare": _add_compare(commands)}
    args = parser.parse_args(arguments)
    try:
        if args.command == "plan":
            from lightning_demo.cli.plan import plan

            return plan(args)
        if args.command == "compare":
            from lightning_demo.cli.compare import compare

            return compare(args)
        from lightning_demo.cli.doctor import doctor

        return doctor(args.device, args.timeout)
    except quantities.BadInput as error:
        parsers[args.command].error(str(error))


def _add_plan(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> argparse.ArgumentParser:
    summary = "Predict a step's bytes and time under DDP, HSDP, FSDP, DeMo and MT-DAO, and print the settings to use."
    parser = commands.add_parser("plan", help=summary, description=summary, allow_abbrev=False)
    model, add = parser.add_mutually_exclusive_group(required=True), parser.add_argument
    model.add_argument("--params", type=quantities.parameters, metavar="COUNT", help="trained parameters, such as 1.3B")
    model.add_argument("--checkpoint", metavar="PATH", help="a torch or safetensors file, or a folder of the latter")
    model.add_argument("--model", metavar="NAME", help="a Hugging Face model's name, or a folder with its config.json")
    add("--nodes", type=quantities.count, required=True, metavar="N", help="the machines, of all sites")
    add("--gpus-per-node", type=quantities.ranks_of_a_node, default=1, metavar="N", help="ranks on each (default: 1)")
    add(
        "--bandwidth",
        type=quantities.bandwidth,
        required=True,
        metavar="RATE",
        help="a node's, or with --sites a site's, such as 1Gbit/s",
    )
    add("--sites", type=quantities.count, metavar="N", help="equal groups of nodes, with the slow link between them")
    add(
        "--inner-bandwidth",
        type=quantities.bandwidth,
        metavar="RATE",
        help="a node's within its site. Without it, --step-time is a whole site's",
    )
    add("--latency", type=quantities.seconds, default=0.001, metavar="TIME", help="a round trip (default: 1ms)")
    add("--step-time", type=quantities.seconds, required=True, metavar="TIME", help="on one node alone, such as 0.8s")
    dtypes = ("fp32", "bf16", "fp16")
    add("--dtype", type=quantities.dtype, choices=dtypes, help="the weights' (default: the checkpoint's, or fp32)")
    add("--gpu-memory", type=quantities.memory, default=80e9, metavar="SIZE", help="of each GPU (default: 80GB)")
    add(
        "--disk-speed",
        type=quantities.bandwidth,
        default=8e9,
        metavar="RATE",
        help="at which a node writes a checkpoint (default: 1GB/s)",
    )
    add("--price", type=quantities.price, metavar="AMOUNT", help="of a node for an hour")
    add("--json", action="store_true", help="print the predictions and the advice as JSON")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="where the job will run (default: cuda)")
    add("--topk", type=quantities.count, metavar="K", help="DeMo's option")
    add("--sync-every", type=quantities.count, metavar="K", help="MT-DAO's option")
    return parser


def _add_doctor(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> argparse.ArgumentParser:
    summary = "Check the installation. Launched on several ranks, also measure the link and try both methods on it."
    parser = commands.add_parser("doctor", help=summary, description=summary, allow_abbrev=False)
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: cuda, if there is a GPU")
    parser.add_argument(
        "--timeout", type=quantities.seconds, default=120, metavar="TIME", help="to wait for a rank (default: 120s)"
    )
    return parser


def _add_compare(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> argparse.ArgumentParser:
    summary = "Run your own script under DDP and under a method, and compare the loss, the bytes and the step time."
    parser = commands.add_parser("compare", help=summary, description=summary, allow_abbrev=False)
    add = parser.add_argument
    add("--steps", type=quantities.count, default=200, metavar="N", help="optimizer steps of each run (default: 200)")
    add("--workers", type=quantities.count, metavar="N", help="the job's nodes (default: as the command says)")
    add("--per-node", type=quantities.ranks_of_a_node, metavar="N", help="ranks on each (default: as the command says)")
    add("--accumulate", action="store_true", help="run each node as one process, which accumulates its ranks' batches")
    add("--method", choices=("demo", "mtdao"), help="default: the script's own choice, or else demo")
    add("--option", action="append", default=[], metavar="NAME=VALUE", help="one of the method's; it may be repeated")
    add("--output", default="lightning-demo-compare", metavar="FOLDER", help="a new folder for the results")
    add("--writable", action="append", default=[], metavar="PATH", help="where the script may really write")
    add("launch", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="what you would type to start the training")
    return parser


if __name__ == "__main__":
    sys.exit(main())
