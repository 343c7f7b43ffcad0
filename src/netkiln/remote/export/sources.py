"""The C source that is particular to one model: its header, the code behind that, and an example."""

import hashlib
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template

from netkiln.base import dtypes
from netkiln.base.dtypes import DType
from netkiln.formats import abi
from netkiln.formats.kiln import Manifest, TensorInfo
from netkiln.ir.types import format_shape
from netkiln.remote.export import state
from netkiln.remote.export.names import Scope, bytes_literal, comment_text, string_literal

_TEMPLATES = Path(__file__).parent / "templates"
_INFER = "netkiln_infer(instance, message)"


def _c_type(dtype: DType) -> str:
    """Types that C lacks are passed as their bits."""
    if dtypes.is_narrow(dtype):
        return f"uint{8 * dtype.itemsize}_t"
    return {"bool": "bool", "float32": "float", "float64": "double"}.get(dtype.name, f"{dtype.name}_t")


def _indented(lines: Iterable[str], depth: int = 1) -> str:
    return "\n".join("    " * depth + line for line in lines)


@dataclass(frozen=True)
class _Field:
    """An input or an output, as a member of a C structure."""

    identifier: str
    tensor: TensorInfo

    @property
    def c_type(self) -> str:
        return _c_type(self.tensor.dtype)

    @property
    def comment(self) -> str:
        name, dtype, shape, optional = self.tensor
        remarks = ", as bits" * dtypes.is_narrow(dtype) + ", or NULL for its default" * optional
        return f"/* {comment_text(f'{name}: {dtype} {format_shape(shape)}{remarks}')} */"

    @property
    def table_entry(self) -> str:
        name, dtype, shape, optional = self.tensor
        kind = dtype.kind if not dtypes.is_narrow(dtype) or dtype == dtypes.FLOAT16 else "V"
        sizes = ", ".join(str(size if isinstance(size, int) else -1) for size in shape or [0])
        return (
            f'{{{string_literal(name)}, "{self.identifier}", "{dtype}", \'{kind}\', {dtype.itemsize}, {len(shape)}, '
            f"(const int64_t[]){{{sizes}}}, {string_literal(format_shape(shape))}, {int(optional)}}},\n"
        )


def _whole(tensors: Sequence[TensorInfo], shown: Sequence[_Field]) -> list[_Field]:
    """With the state's tensors among those that a user sees."""
    by_name = {each.tensor.name: each for each in shown}
    return [by_name.get(each.name) or _Field("state", each) for each in tensors]


class Sources:
    def __init__(self, name: str, manifest: Manifest) -> None:
        self.name = name
        self.manifest = manifest = state.for_c(manifest)
        inputs, outputs = Scope(), Scope()
        self._inputs = [_Field(inputs.identifier(each.name, "input"), each) for each in manifest.user_inputs]
        self._outputs = [_Field(outputs.identifier(each.name, "output"), each) for each in manifest.user_outputs]
        free = dict.fromkeys(size for each in manifest.user_inputs for size in each.shape if isinstance(size, str))
        self._sizes = {size: inputs.identifier(size, "size") for size in free}

    @property
    def description_symbol(self) -> str:
        return f"netkiln_model_{self.name}"

    @property
    def program_macros(self) -> dict[str, str]:
        """The symbols that `c/program.c` needs."""
        if not self.manifest.has_state:
            return {"MODEL": self.description_symbol}
        return {"MODEL": f"netkiln_shown_{self.name}", "STATE": f"netkiln_state_of_{self.name}"}

    @property
    def entry_symbol(self) -> str:
        """The model's own, so that a program can hold several. It is as long as `abi.ENTRY`, which it overwrites."""
        return f"kiln_{hashlib.sha256(self.name.encode()).hexdigest()}"[: len(abi.ENTRY)]

    def header(self) -> str:
        inputs = [f"const {each.c_type} *{each.identifier}; {each.comment}" for each in self._inputs]
        inputs += [f"size_t {field}; /* the size '{comment_text(size)}' */" for size, field in self._sizes.items()]
        outputs = []
        for each in self._outputs:
            shape = f" size_t shape[{len(each.tensor.shape)}];" if each.tensor.shape else ""
            outputs += [
                each.comment,
                f"struct {{ const {each.c_type} *data; size_t count;{shape} }} {each.identifier};",
            ]
        return self._fill(
            "header.h.in",
            NAME=self.name.upper(),
            input_fields=_indented(inputs or ["char unused; /* the model has no inputs */"]),
            output_fields=_indented(outputs or ["char unused; /* the model has no outputs */"]),
            sessions=self._fill("session_header.h.in") if self.manifest.has_state else "",
        )

    def binding(self, weights_header: bytes, weights_bytes: int) -> str:
        give, take, state_symbol = [], [], self.program_macros.get("STATE")
        inputs, outputs = _whole(self.manifest.inputs, self._inputs), _whole(self.manifest.outputs, self._outputs)
        for each in self._inputs:
            position = inputs.index(each)
            shape = f"(size_t[]){{{', '.join(self._size_expressions(each) or ['0'])}}}"
            give.append(
                f"if (!netkiln_give(instance, {position}, inputs->{each.identifier}, {shape}, message)) return false;"
            )
        for each in self._outputs:
            position, member = outputs.index(each), f"outputs->{each.identifier}"
            shape = f"{member}.shape" if each.tensor.shape else "NULL"
            take.append(f"{member}.data = netkiln_take(instance, {position}, {shape}, &{member}.count);")
        return self._fill(
            "binding.c.in",
            header=self.header(),
            entry=self.entry_symbol,
            weights_header=bytes_literal(weights_header),
            weights_bytes=weights_bytes,
            buffer_count=self.manifest.buffers,
            check_table="".join(f"{string_literal(check)},\n" for check in self.manifest.checks),
            give_inputs=_indented(give),
            take_outputs=_indented(take),
            sessions=self._session_binding() if state_symbol else "",
            infer=f"netkiln_infer_afresh(instance, &{state_symbol}, message)" if state_symbol else _INFER,
            **self._tables(inputs, outputs),
        )

    def _session_binding(self) -> str:
        return self._fill(
            "session_binding.c.in",
            shown=self.program_macros["MODEL"],
            state=self.program_macros["STATE"],
            state_table=state.state_table(self.manifest),
            state_fields=_indented(state.state_fields(self.manifest)),
            **self._tables(self._inputs, self._outputs),
        )

    def _tables(self, inputs: Sequence[_Field], outputs: Sequence[_Field]) -> dict[str, object]:
        return {
            "description": self.description_symbol,
            "target_string": string_literal(self.manifest.target),
            "input_count": len(inputs),
            "output_count": len(outputs),
            "input_table": "".join(each.table_entry for each in inputs),
            "output_table": "".join(each.table_entry for each in outputs),
        }

    def example(self, zig_flags: Sequence[str]) -> str:
        required = [each for each in self._inputs if not each.tensor.optional]
        fill = [f"inputs.{field} = {self._usual_size(size)};" for size, field in self._sizes.items()]
        for each in required:
            count = " * ".join(self._size_expressions(each, "inputs.") or ["1"])
            fill.append(f"inputs.{each.identifier} = calloc({count}, sizeof({each.c_type}));")
        printing = []
        for each in self._outputs:
            member = f"outputs.{each.identifier}"
            printing += [
                f'printf("{each.identifier}:");',
                f"for (size_t i = 0; i < {member}.count && i < 10; i++)",
                f'    printf(" %g", (double){member}.data[i]);',
                'printf("\\n");',
            ]
        files = f"{self.name}_example.c lib{self.name}.a"
        return self._fill(
            "example.c.in",
            zig_command=f"python -m ziglang cc {shlex.join(zig_flags)} {files} -o {self.name}_example",
            cc_command=f"cc {files} -lm -pthread -o {self.name}_example",
            fill_inputs=_indented(fill),
            print_outputs=_indented(printing, 2),
            free_inputs=_indented(f"free((void *)inputs.{each.identifier});" for each in required),
        )

    def _size_expressions(self, field: _Field, owner: str = "inputs->") -> list[str]:
        return [owner + self._sizes[size] if isinstance(size, str) else str(size) for size in field.tensor.shape]

    def _usual_size(self, size: str) -> int:
        """A batch of one, a picture of the usual side, or else a short sequence."""
        shape = next(each.shape for each in self.manifest.inputs if size in each.shape)
        return 1 if shape[0] == size else 224 if len(shape) == 4 and 3 in shape else 32

    def _fill(self, template: str, **values: object) -> str:
        text = Template((_TEMPLATES / template).read_text(encoding="ascii"))
        return text.substitute(values, name=self.name, target=comment_text(self.manifest.target))
