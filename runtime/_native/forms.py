"""A rule's programs: one for all parameters or, if it looks at shapes, one for each number of dimensions."""

from collections import ChainMap
from dataclasses import dataclass, field, replace

import torch

from scriptoptim._native import shapes
from scriptoptim._native.errors import NoKernel
from scriptoptim._native.flow import crosses_tensors
from scriptoptim._native.graphs import update_graph
from scriptoptim._native.passes import prune, share
from scriptoptim._native.probes import first_states
from scriptoptim._native.program import GATHERS, REDUCTIONS, Program, Stream
from scriptoptim._native.translate import StateShapes, translate
from scriptoptim.scripted import jit

RANKS = range(len(shapes.PROBE) + 1)


@dataclass(frozen=True)
class Forms:
    # By number of dimensions. Tensors of another number are left to the portable kernel.
    programs: dict[int, Program]
    # Whether the one program holds for any number.
    universal: bool
    # Whether all that `init` makes has the parameter's shape, and whether it all has its rows.
    state_by_element: bool
    state_by_row: bool
    # That of the sums over all groups.
    measure: Program | None
    # Why a number of dimensions has no program.
    gaps: dict[int, NoKernel] = field(default_factory=dict)

    @property
    def reach(self) -> str | None:
        """None if there are tensors that it cannot speak for."""
        programs = self.programs.values()
        nodes = [node for program in programs for node in program.nodes]
        if any(node.op in GATHERS for node in nodes):
            return "batch"
        if not self.universal and len(programs) < len(RANKS):
            return None
        if any(program.sets_scalars_in_a_loop for program in programs):
            return "tensor"
        sees_more = any(node.op in (*REDUCTIONS, "size", "dtype") for node in nodes)
        if self.universal and self.state_by_element and not sees_more:
            return "element"
        ranked = (node for rank, program in self.programs.items() if rank > 0 for node in program.nodes)
        crosses_rows = any(0 in node.span - node.axes for node in ranked)
        return "row" if self.state_by_row and not crosses_rows else "tensor"


def _probe(engine: jit.ScriptModule) -> dict[int, list[StateShapes]]:
    found: dict[int, list[StateShapes]] = {}
    for rank, state in first_states(engine):
        found.setdefault(rank, []).append(
            {
                key: shapes.from_probe(tensor.shape, rank) if tensor.dtype == torch.float32 else None
                for key, tensor in state.items()
            }
        )
    return found


def _kinds(rank: int, state: StateShapes) -> dict[str, str]:
    own = shapes.of_param(rank)
    return {key: "own" if shape == own else "one" if shape == () else "other" for key, shape in state.items()}


def _split(program: Program) -> tuple[Program, Program | None]:
    """The update, and the measuring that comes before it."""

    def unwritten(stream: Stream) -> Stream:
        return replace(stream, result=stream.load, written=stream.read)

    state = {key: unwritten(stream) for key, stream in program.state.items()}
    measure = replace(program, param=unwritten(program.param), state=state, scalars={})
    return prune(share(replace(program, totals=[]))), prune(share(measure)) if program.totals else None


def _checked(program: Program) -> Program:
    for node in program.nodes:
        if node.op == "carried":
            raise NoKernel(f"a turn of its loop reads what the last turn has left{node.place}")
        if node.op in GATHERS and program.sets_scalars_in_a_loop:
            raise NoKernel(f"it sets scalars in a loop, and also sums over the batch{node.place}")
    return program


def forms_of(engine: jit.ScriptModule) -> Forms:
    """Raises NoKernel, with the line that stood in the way, if the rule has no program for any tensor."""
    graph, has_init = update_graph(engine), engine._c._has_method("_init")
    tried = (_probe(engine) if has_init else {}) or {rank: [] for rank in RANKS}
    # Where the options decide an entry's shape, a kernel is for the first that was found.
    probes = {rank: dict(ChainMap(*states)) for rank, states in tried.items()}
    made = [(rank, shape) for rank, states in tried.items() for state in states for shape in state.values()]
    kinds = [_kinds(rank, state) for rank, state in probes.items() if rank > 0] or [{}]
    alike = all(kind == kinds[0] for kind in kinds) and "other" not in kinds[0].values()
    by_element = all(shape == shapes.of_param(rank) for rank, shape in made)
    by_row = all(shape is not None and shape[:1] == ((0,),) for rank, shape in made if rank)
    programs, failures = {}, {}
    for rank in sorted(probes, key=lambda rank: (rank != 2, -rank)):
        try:
            program, measure = _split(translate(graph, rank, probes[rank]))
            programs[rank] = _checked(program)
        except NoKernel as error:
            failures[rank] = error
            continue
        if alike and rank > 0 and not program.needs_rank and not failures:
            forms = Forms(programs, True, by_element, by_row, measure and _checked(measure))
            break
        if measure:
            raise NoKernel("its sums over all groups depend on the parameters' shapes")
    else:
        if not programs:
            raise next(iter(failures.values()))
        # Each program takes all of the batch's tensors to be like its own.
        gathers = any(node.op in GATHERS for program in programs.values() for node in program.nodes)
        if gathers or crosses_tensors(graph):
            raise NoKernel("it mixes the batch's tensors, and also treats them by their dimensions")
        forms = Forms(dict(sorted(programs.items())), False, by_element, by_row, None, failures)
    if not has_init and forms.reach != "element":
        raise NoKernel("it is not elementwise, and a file of format 1 does not tell the shapes of its state")
    return forms
