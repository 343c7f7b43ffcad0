"""The commands' arguments. Each imports what it needs when it runs, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer

from netkiln.cli.serving import serve

app = typer.Typer(
    help="Compile trained neural networks to fast native code for CPUs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

GraphPath = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx or a .pt2 file.")]
ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx, a .pt2 or a .kiln file.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=1x3x224x224", help="An input's shape. A word in it leaves that size free."),
]
CalibrationPath = Annotated[
    Path | None, typer.Option("--calibration", metavar="FILE", help="Use int8, as `netkiln quantize` calibrated it.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", metavar="FILE.npz | NAME=FILE ...", help="The arrays or pictures to run on."),
]
MoreInputs = Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")]  # lets one --input take several
Resize = Annotated[
    str | None, typer.Option(metavar="N | HxW", help="A picture's shorter side, or its size.  [default: 8/7 of --crop]")
]
Crop = Annotated[
    str | None, typer.Option(metavar="N | HxW", help="What is kept of its centre.  [default: the model's size, or 224]")
]
Mean = Annotated[
    str | None, typer.Option(metavar="R,G,B", help="Subtracted from its values of 0 to 1.  [default: ImageNet's]")
]
Std = Annotated[str | None, typer.Option(metavar="R,G,B", help="Then divides them.  [default: ImageNet's]")]
Bgr = Annotated[bool, typer.Option("--bgr", help="The model takes blue first; so do --mean and --std.")]
Target = Annotated[str, typer.Option(help="The CPU to compile for, such as x86-64-v3.")]
Threads = Annotated[int | None, typer.Option(help="The most threads to use.  [default: one for each core]")]
On = Annotated[
    str | None, typer.Option(metavar="URL", help="Run on a board: qemu://ARCH, ssh://user@host or tcp://host:port.")
]
Timeout = Annotated[float | None, typer.Option(help="The seconds that a call may take on a board.  [default: 300]")]
Json = Annotated[bool, typer.Option("--json", help="Report as JSON.")]


@app.command(epilog="Example: netkiln demo")
def demo(as_json: Json = False) -> None:
    """Compile a small digit classifier, and classify held-out digits."""
    from netkiln.cli.demo import run_demo

    run_demo(as_json)


@app.command(epilog="Example: netkiln compile model.onnx -o model.kiln --shape pixel_values=1x3x224x224")
def compile(
    model: GraphPath,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.kiln", help="The file to write.")],
    target: Target = "host",
    shape: Shapes = None,
    calibration: CalibrationPath = None,
) -> None:
    """Compile a model to a .kiln file."""
    from netkiln.cli.running import compile_model

    compile_model(model, output, target, shape or [], calibration)


@app.command(epilog="Example: netkiln run model.kiln --input x=x.npy mask=mask.npy -o outputs.npz")
def run(
    model: ModelPath,
    more_inputs: MoreInputs = None,
    inputs: Inputs = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="OUT.npz", help="Save the outputs.")] = None,
    shape: Shapes = None,
    calibration: CalibrationPath = None,
    resize: Resize = None,
    crop: Crop = None,
    mean: Mean = None,
    std: Std = None,
    bgr: Bgr = False,
    threads: Threads = None,
    on: On = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Run a model on pictures, or on arrays from .npz, .npy or parameter files."""
    from netkiln.cli.arrays import InputFiles, parse_preprocessing
    from netkiln.cli.boards import board_at
    from netkiln.cli.running import run_model

    files = InputFiles([*(inputs or []), *(more_inputs or [])], parse_preprocessing(resize, crop, mean, std, bgr))
    with board_at(on, timeout) as board:
        run_model(model, files, output, shape or [], calibration, threads, board, as_json)


@app.command(epilog="Example: netkiln inspect model.onnx --graph optimised")
def inspect(
    model: ModelPath,
    shape: Shapes = None,
    calibration: CalibrationPath = None,
    target: Target = "host",
    graph: Annotated[
        str | None, typer.Option(metavar="STAGE", help="Print the graph instead: imported, optimised or lowered.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show a model's inputs, outputs, operators, fusions and memory."""
    from netkiln.cli.inspecting import inspect_model

    inspect_model(model, shape or [], calibration, target, graph, as_json)


@app.command(epilog="Example: netkiln check model.onnx --input inputs.npz")
def check(
    model: GraphPath,
    more_inputs: MoreInputs = None,
    inputs: Inputs = None,
    shape: Shapes = None,
    calibration: CalibrationPath = None,
    resize: Resize = None,
    crop: Crop = None,
    mean: Mean = None,
    std: Std = None,
    bgr: Bgr = False,
    threads: Threads = None,
    on: On = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Compare compiled code with the reference, and name the first node that differs."""
    from netkiln.cli.arrays import InputFiles, parse_preprocessing
    from netkiln.cli.boards import board_at
    from netkiln.cli.checking import check_model

    files = InputFiles([*(inputs or []), *(more_inputs or [])], parse_preprocessing(resize, crop, mean, std, bgr))
    with board_at(on, timeout) as board:
        if not check_model(model, files, shape or [], calibration, threads, board, as_json):
            raise typer.Exit(1)


@app.command(epilog="Example: netkiln bench model.onnx --shape input_ids=1x128 --profile")
def bench(
    model: ModelPath,
    more_inputs: MoreInputs = None,
    inputs: Inputs = None,
    shape: Shapes = None,
    calibration: CalibrationPath = None,
    resize: Resize = None,
    crop: Crop = None,
    mean: Mean = None,
    std: Std = None,
    bgr: Bgr = False,
    threads: Threads = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to measure.")] = 2.0,
    profile: Annotated[bool, typer.Option("--profile", help="Also show time and GFLOP/s for each kernel.")] = False,
    on: On = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Measure a model's latency."""
    from netkiln.cli.arrays import InputFiles, parse_preprocessing
    from netkiln.cli.boards import board_at
    from netkiln.cli.timing import bench_model

    files = InputFiles([*(inputs or []), *(more_inputs or [])], parse_preprocessing(resize, crop, mean, std, bgr))
    with board_at(on, timeout) as board:
        bench_model(model, files, shape or [], calibration, threads, board, seconds, profile, as_json)


@app.command(epilog="Example: netkiln quantize resnet.onnx --samples photos -o resnet.kiln")
def quantize(
    model: GraphPath,
    samples: Annotated[Path, typer.Option(metavar="DIR", help="Typical inputs: .npz files, .npy files or pictures.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.kiln", help="The file to write.")],
    method: Annotated[str, typer.Option(metavar="ifmr|minmax|percentile", help="How ranges are chosen.")] = "ifmr",
    target: Target = "host",
    shape: Shapes = None,
    resize: Resize = None,
    crop: Crop = None,
    mean: Mean = None,
    std: Std = None,
    bgr: Bgr = False,
    as_json: Json = False,
) -> None:
    """Quantize a model to int8, report what that cost, and write OUT.kiln and OUT.calibration.json."""
    from netkiln.cli.arrays import parse_preprocessing
    from netkiln.cli.quantizing import quantize_model

    preprocessing = parse_preprocessing(resize, crop, mean, std, bgr)
    quantize_model(model, samples, preprocessing, output, method, target, shape or [], as_json)


@app.command(epilog="Example: netkiln agent --port 9090 --launcher qemu-ppc")
def agent(
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on, or 0 for any free one.")] = 9090,
    host: Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 lets other machines in.")] = "127.0.0.1",
    launcher: Annotated[str, typer.Option(metavar="CMD", help="What starts each program, such as qemu-ppc.")] = "",
) -> None:
    """Run the models that clients with the token send to tcp://HOST:PORT."""
    from netkiln.cli.boards import run_agent

    run_agent(host, port, launcher)


@app.command(epilog="Example: netkiln export model.onnx --target aarch64 -o deploy")
def export(
    model: ModelPath,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")],
    target: Annotated[
        str | None, typer.Option(help="The CPU to compile for, such as aarch64.  [default: host, or a .kiln's own]")
    ] = None,
    shape: Shapes = None,
    calibration: CalibrationPath = None,
    name: Annotated[
        str | None, typer.Option(help="What the files and the C functions are called.  [default: as MODEL]")
    ] = None,
) -> None:
    """Write a static program, and a static library with a C header and an example."""
    from netkiln.cli.exporting import export_model

    export_model(model, output, target, shape or [], calibration, name)


app.command(
    epilog="Example: netkiln serve --model-repository models",
    context_settings={"ignore_unknown_options": True},  # many of Triton's flags mean nothing here, and get a warning
)(serve)


@app.command(
    epilog="Example: netkiln compat deploy_with_tvm.py --its-own-option",
    context_settings={"allow_interspersed_args": False},  # what follows SCRIPT is the script's
)
def compat(
    script: Annotated[str, typer.Argument(metavar="SCRIPT.py", help="A script that imports tvm, nnvm or torch_npu.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's arguments.")] = None,
) -> None:
    """Run a Python script, with netkiln behind the names of TVM, NNVM and torch_npu."""
    from netkiln.compat.script import run_script

    run_script(script, arguments or [])
