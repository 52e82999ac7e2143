"""Counts the kernels of an optimized HLO module, and the bytes that they read and write.

A kernel's traffic is its inputs plus its outputs, with no credit for caches. That ranks
formulations of memory-bound code. It is an estimate, never a timing.
"""

import math
import re
from collections import Counter
from typing import NamedTuple

NO_KERNEL = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "opt-barrier",
    "fusion-done",
}
PARTIAL_READS = {"gather", "dynamic-slice", "slice"}
UPDATE_OPERAND_INDEX = {"scatter": 2, "dynamic-update-slice": 1}  # Of the in-place opcodes.
COMPUTATION = re.compile(r"(ENTRY )?%(\S+) .*\{$")
INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.+?) ([a-z][a-z-]*)\((.*?)\)(?:, (.*))?$")
ARRAY_TYPE = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Instruction(NamedTuple):
    byte_count: float  # Of its result.
    opcode: str
    operands: list[str]
    attributes: str

    def find_attribute(self, pattern, default=None):
        match = re.search(pattern, self.attributes)
        return match[1] if match else default


def parse_computations(hlo_text):
    """Returns {computation name: {instruction name: Instruction}}."""
    computations, current = {}, {}
    for line in hlo_text.splitlines():
        if header := COMPUTATION.match(line):
            current = computations["ENTRY" if header[1] else header[2]] = {}
        elif match := INSTRUCTION.match(line):
            byte_count = sum(
                int(bits or 8) / 8 * math.prod(int(n) for n in dimensions.split(",") if n)
                for bits, dimensions in ARRAY_TYPE.findall(match[2])
            )
            operands = re.findall(r"%([^\s,]+)", match[4])
            current[match[1]] = Instruction(byte_count, match[3], operands, match[5] or "")
    return computations


def count_fusion_bytes(body):
    """Gathers and slices read only their results; in-place updates write only their updates."""
    root = list(body.values())[-1]
    updated, written_bytes = None, root.byte_count
    if root.opcode in UPDATE_OPERAND_INDEX:
        updated = root.operands[0]
        written_bytes = 2 * body[root.operands[UPDATE_OPERAND_INDEX[root.opcode]]].byte_count

    def count_read_bytes(name):
        total = 0
        for user_name, user in body.items():
            if user.opcode in PARTIAL_READS and user.operands[0] == name:
                total += user.byte_count
            elif name in user.operands:
                is_view = user.opcode == "bitcast"
                total += count_read_bytes(user_name) if is_view else body[name].byte_count
        return 0 if name == updated else min(total, body[name].byte_count)

    parameters = (name for name, instruction in body.items() if instruction.opcode == "parameter")
    return written_bytes + sum(map(count_read_bytes, parameters))


def count_traffic(hlo_text):
    """Returns counters of launches and of bytes by instruction name, with loops multiplied out.

    A loop whose trip count is not a constant counts once.
    """
    computations, launches, traffic = parse_computations(hlo_text), Counter(), Counter()

    def visit(computation_name, repeat_count):
        body = computations[computation_name]
        for name, instruction in body.items():
            callee = instruction.find_attribute(r"(?:body|to_apply|calls)=%([^\s,]+)")
            if instruction.opcode in ("while", "call"):
                trip_count = instruction.find_attribute(r'"known_trip_count":\{"n":"(\d+)"', 1)
                visit(callee, repeat_count * int(trip_count))
            elif instruction.opcode not in NO_KERNEL:
                if instruction.opcode in ("fusion", "fusion-start"):
                    byte_count = count_fusion_bytes(computations[callee])
                else:
                    operands = (body[operand] for operand in instruction.operands)
                    byte_count = sum(array.byte_count for array in (instruction, *operands))
                launches[name] += repeat_count
                traffic[name] += repeat_count * byte_count

    visit("ENTRY", 1)
    return launches, traffic
