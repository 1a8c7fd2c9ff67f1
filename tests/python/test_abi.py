"""The ctypes declarations against the header."""

import ctypes
import re
import subprocess
import sys
import tempfile
import unittest

from commsvc import _abi, _errors, _library
from harness import ROOT

HEADER = re.sub(r"/\*.*?\*/", "", (ROOT / "include/commsvc.h").read_text(), flags=re.S)
CONSTANTS = {name.lower(): int(n) for name, n in re.findall(r"COMMSVC_(\w+) = (\d+)", HEADER)}


class Declarations(unittest.TestCase):
    def test_constants(self):
        ours = {name: t.code for name, t in _abi.DATATYPES.items()} | _abi.OPS
        theirs = {k: v for k, v in CONSTANTS.items() if not k.startswith(("err_", "success"))}
        self.assertEqual(ours, theirs)
        self.assertEqual(_errors.INTERRUPTED, CONSTANTS["err_interrupted"])
        for kind in _errors.Error.__subclasses__():
            name = re.sub(r"(?<=.)([A-Z])", r"_\1", kind.__name__.removesuffix("Error")).lower()
            self.assertEqual(kind.code, CONSTANTS["err_" + name.replace("argument", "arg")])

    def test_type_sizes(self):
        library, size = ctypes.CDLL(_library._find()), ctypes.c_size_t()
        for name, datatype in _abi.DATATYPES.items():
            self.assertEqual(library.commsvc_type_size(datatype.code, ctypes.byref(size)), 0)
            self.assertEqual(size.value, datatype.size, name)

    def test_parameters(self):
        for name, parameters in _abi.FUNCTIONS.items():
            declared = re.search(rf"int commsvc_{name}\((.*?)\);", HEADER, flags=re.S)[1]
            narrow = [
                bool(re.fullmatch(r"\s*(int|commsvc_datatype_t|commsvc_op_t) \w+", parameter))
                for parameter in declared.split(",")
                if parameter != "void"
            ]
            self.assertEqual([p is ctypes.c_int for p in parameters], narrow, name)

    def test_layouts(self):
        facts = [
            f"(intptr_t)COMMSVC_{name} == {getattr(_abi, name):.0f}"
            for name in ("BLOCKING", "IN_PLACE", "NO_TIMEOUT", "NO_DEVICE")
        ]
        for name, structure in {
            "commsvc_config_t": _abi.Config,
            "commsvc_stats_t": _abi.Stats,
        }.items():
            facts.append(f"sizeof({name}) == {ctypes.sizeof(structure)}")
            for field, _ in structure._fields_:
                facts.append(f"offsetof({name}, {field}) == {getattr(structure, field).offset}")
        source = f"#include <commsvc.h>\nint main(void) {{ return !({' && '.join(facts)}); }}"
        with tempfile.TemporaryDirectory() as folder:
            compiler = ["cc", "-I", ROOT / "include", "-x", "c", "-", "-o", f"{folder}/facts"]
            subprocess.run(compiler, input=source, text=True, check=True)
            self.assertEqual(subprocess.run([f"{folder}/facts"]).returncode, 0, facts)

    def test_import_loads_nothing(self):
        script = (
            "import sys, commsvc\n"
            "maps = open('/proc/self/maps').read()\n"
            "print({'numpy', 'torch'} & set(sys.modules), 'libcommsvc' in maps)"
        )
        self.assertEqual(subprocess.check_output([sys.executable, "-c", script]), b"set() False\n")
