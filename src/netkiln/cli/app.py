"""The commands' arguments. Each imports what it needs when it runs, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer

from netkiln.cli import options
from netkiln.cli.serving import serve
from netkiln.cli.triton_flags import TritonCommand

app = typer.Typer(
    help="Compile trained neural networks to fast native code for CPUs.",
    epilog="Example: netkiln bench hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command(epilog="Example: netkiln demo")
def demo(as_json: options.Json = False) -> None:
    """Compile a small digit classifier, and classify held-out digits."""
    from netkiln.cli.demo import run_demo

    run_demo(as_json)


@app.command(epilog="Example: netkiln compile model.onnx -o model.kiln --shape pixel_values=1x3x224x224")
@options.with_groups
def compile(
    model: options.GraphPath, output: options.KilnOutput, compiling: options.Compiling, target: options.Target = "host"
) -> None:
    """Compile a model to a .kiln file."""
    from netkiln.cli.running import compile_model
    from netkiln.cli.sources import ModelFile

    compile_model(ModelFile(model, compiling), output, target)


@app.command(epilog="Example: netkiln run model.kiln --input x=x.npy mask=mask.npy -o outputs.npz")
@options.with_groups
def run(
    model: options.ModelPath,
    compiling: options.Compiling,
    running: options.Running,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="OUT.npz", help="Save the outputs.")] = None,
    as_json: options.Json = False,
) -> None:
    """Run a model on pictures, or on arrays from .npz, .npy or parameter files."""
    from netkiln.cli.jobs import open_job
    from netkiln.cli.running import run_model

    with open_job(model, compiling, running) as job:
        run_model(job, output, as_json)


@app.command(epilog="Example: netkiln inspect model.onnx --html model.html")
@options.with_groups
def inspect(
    model: options.ModelPath,
    compiling: options.Compiling,
    target: options.Target = "host",
    graph: Annotated[
        str | None,
        typer.Option(
            metavar="STAGE",
            help="Print one stage instead: imported, optimised, lowered, fused, selected, planned or emitted.",
        ),
    ] = None,
    html: options.Html = None,
    as_json: options.Json = False,
) -> None:
    """Show a model's inputs, outputs, operators, fusions and memory."""
    from netkiln.cli.inspecting import inspect_model
    from netkiln.cli.sources import ModelFile

    inspect_model(ModelFile(model, compiling), target, graph, html, as_json)


@app.command(epilog="Example: netkiln check model.onnx --input inputs.npz")
@options.with_groups
def check(
    model: options.GraphPath, compiling: options.Compiling, running: options.Running, as_json: options.Json = False
) -> None:
    """Compare compiled code with the reference, and name the first node that differs."""
    from netkiln.cli.checking import check_model
    from netkiln.cli.jobs import open_job

    with open_job(model, compiling, running) as job:
        if not check_model(job, as_json):
            raise typer.Exit(1)


@app.command(epilog="Example: netkiln bench model.onnx --shape input_ids=1x128 --profile")
@options.with_groups
def bench(
    model: options.ModelPath,
    compiling: options.Compiling,
    running: options.Running,
    seconds: Annotated[float, typer.Option(min=0, help="How long to measure.")] = 2.0,
    profile: Annotated[bool, typer.Option("--profile", help="Also show time and GFLOP/s for each kernel.")] = False,
    html: options.Html = None,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a timeline for Perfetto.")] = None,
    as_json: options.Json = False,
) -> None:
    """Measure a model's latency."""
    from netkiln.cli.jobs import open_job
    from netkiln.cli.timing import bench_model

    with open_job(model, compiling, running) as job:
        bench_model(job, seconds, profile, html, trace, as_json)


@app.command(epilog="Example: netkiln chat hf://HuggingFaceTB/SmolLM2-135M-Instruct --weights int8")
def chat(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL", help="hf://owner/repo, a checkpoint's folder, or its .kiln.")
    ],
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Answer this, and end.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    weights: options.Weights = None,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens in a reply.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 takes the likeliest token each time.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Draw among this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Draw among the likeliest that add up to this.")] = None,
    repetition_penalty: Annotated[float | None, typer.Option(help="Above 1, repeats are less likely.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the draws repeatable.")] = None,
    threads: options.Threads = None,
) -> None:
    """Talk with a language model. The options' defaults are its checkpoint's."""
    from netkiln.cli import chatting
    from netkiln.cli.sources import ModelFile

    drawing = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    sampling = {**drawing, "max_tokens": max_tokens, "repetition_penalty": repetition_penalty}
    chatting.chat(ModelFile(model, options.Compiling(weights=weights)), prompt, system, threads, sampling)


@app.command(epilog="Example: netkiln quantize resnet.onnx --samples photos -o resnet.kiln")
@options.with_groups
def quantize(
    model: options.GraphPath,
    samples: Annotated[Path, typer.Option(metavar="DIR", help="Typical inputs: .npz files, .npy files or pictures.")],
    output: options.KilnOutput,
    pictures: options.Pictures,
    method: Annotated[str, typer.Option(metavar="ifmr|minmax|percentile", help="How ranges are chosen.")] = "ifmr",
    target: options.Target = "host",
    shape: options.Shapes = None,
    precision: options.Precision = None,
    operators: options.Operators = None,
    weights: Annotated[
        str | None, typer.Option(metavar="int4|int8", help="Quantize only the weights. Samples may be .txt files.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Quantize a model to int8, report what that cost, and write OUT.kiln and OUT.calibration.json."""
    from netkiln.cli.parsing import parse_preprocessing
    from netkiln.cli.quantizing import quantize_model
    from netkiln.cli.sources import ModelFile

    preprocessing = parse_preprocessing(*pictures)
    file = ModelFile(model, options.Compiling(shape, precision=precision, operators=operators))
    quantize_model(file, samples, preprocessing, output, method=method, weights=weights, target=target, as_json=as_json)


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
@options.with_groups
def export(
    model: options.ModelPath,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")],
    compiling: options.Compiling,
    target: Annotated[
        str | None, typer.Option(help="The CPU to compile for, such as aarch64.  [default: host, or a .kiln's own]")
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="What the files and the C functions are called.  [default: as MODEL]")
    ] = None,
) -> None:
    """Write a static program, and a static library with a C header and an example."""
    from netkiln.cli.exporting import export_model
    from netkiln.cli.sources import ModelFile

    export_model(ModelFile(model, compiling), output, target, name)


app.command(
    cls=TritonCommand,
    epilog="Example: netkiln serve --model-repository models",
    context_settings={"ignore_unknown_options": True},  # many of Triton's flags mean nothing here, and get a warning
)(serve)


@app.command(
    epilog="Example: netkiln compat deploy_with_tvm.py --its-own-option",
    context_settings={"allow_interspersed_args": False},  # what follows SCRIPT is the script's
)
def compat(
    script: Annotated[str, typer.Argument(metavar="SCRIPT.py", help="A script written for another tool.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's arguments.")] = None,
    onnxruntime: Annotated[bool, typer.Option("--onnxruntime", help="Stand in for onnxruntime too.")] = False,
) -> None:
    """Run a Python script, with netkiln behind the names of TVM, NNVM and torch_npu."""
    from netkiln.cli.interrupts import let_interrupts_be_caught
    from netkiln.compat.script import run_script

    if onnxruntime:
        from netkiln.onnxruntime import install

        install()
    let_interrupts_be_caught()
    run_script(script, arguments or [])
