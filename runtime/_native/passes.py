"""What is done to a program before it is rendered, for any target."""

from dataclasses import replace

from scriptoptim._native.program import Node, Program, Stream


def share(program: Program) -> Program:
    """Computes once what the rule computes several times."""
    first: dict[object, Node] = {}
    now: dict[Node, Node] = {}
    for node in program.nodes:
        args = tuple(now[arg] for arg in node.args)
        guard = tuple((now[condition], holds) for condition, holds in node.guard)
        key = node.op, node.type, args, repr(node.value), guard, node.axes, node.span
        now[node] = first.setdefault(key, replace(node, args=args, guard=guard))

    def moved(stream: Stream) -> Stream:
        return Stream(
            now[stream.load], now[stream.result], now[stream.read], now[stream.written], stream.shape
        )

    state = {key: moved(stream) for key, stream in program.state.items()}
    scalars = {key: now[node] for key, node in program.scalars.items()}
    return replace(
        program,
        nodes=list(first.values()),
        param=moved(program.param),
        grad=now[program.grad],
        state=state,
        scalars=scalars,
        totals=[now[node] for node in program.totals],
    )


def prune(program: Program) -> Program:
    """Drops the nodes that no result depends on."""
    needed = set(program.results())
    for node in reversed(program.nodes):
        if node in needed:
            needed.update(node.inputs())
    return replace(program, nodes=[node for node in program.nodes if node in needed])
