"""Print the CPU kernels of the installed ONNX Runtime, as a table for onnxscript_ops/targets/data.

It needs nothing but onnxruntime, so that it runs in the environment of any version.
"""

import collections

import onnxruntime
from onnxruntime.capi import _pybind_state

NAMES = {"float": "float32", "double": "float64", "float8e4m3fn": "float8_e4m3fn"}
NAMES |= {f"float8{kind}": f"float8_{kind}" for kind in ("e4m3fnuz", "e5m2", "e5m2fnuz")}
NAMES |= {name: name for name in ("bool", "float16", "bfloat16")}
NAMES |= {f"{u}int{bits}": f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)}
NO_LAST_VERSION = 99
OLDEST_OPSET = 11


def main() -> None:
    table = collections.defaultdict(set)
    for kernel in _pybind_state.get_all_opkernel_def():
        first, last = kernel.version_range
        if kernel.provider != "CPUExecutionProvider" or kernel.domain:
            continue
        for variable, types in (kernel.type_constraints or {"-": []}).items():
            names = (name.removeprefix("tensor(").removesuffix(")") for name in types)
            row = (kernel.op_name, first, min(last, NO_LAST_VERSION), variable)
            table[row].update(NAMES[name] for name in names if name in NAMES)
    print(f"# ONNX Runtime {onnxruntime.__version__}, written by scripts/list_kernels.py.")
    print("# operator | first and last version | type variable | dtypes")
    superseded = {(name, last) for name, first, last, _ in table if last < OLDEST_OPSET}
    current = {
        name: max(n for other, n, *_ in table if other == name and n <= OLDEST_OPSET)
        for name, _ in superseded
    }
    for (name, first, last, variable), types in sorted(table.items()):
        if last >= current.get(name, 0):  # no graph holds an older version
            print(name, f"{first} {last}", variable, " ".join(sorted(types)), sep=" | ")


if __name__ == "__main__":
    main()
