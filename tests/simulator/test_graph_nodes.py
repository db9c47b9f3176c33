"""Graphs that are built node by node, and host functions that nothing waits for."""

from simulator.programs import simulate

INVALID_VALUE = 1


def test_an_executable_keeps_its_own_copy_of_each_node_which_can_be_changed():
    job = simulate(
        """
        context, block, stream = start(), allocate(), new_stream()
        def memset(value):
            return (c_uint64 * 5)(block, 0, value | 1 << 32, 4, 1)
        def launched():
            call("cuGraphLaunch", executable, stream)
            call("cuStreamSynchronize", stream)
            return read(block, 1)[0]

        graph = make("cuGraphCreate", 0)
        first = make("cuGraphAddMemsetNode", graph, None, 0, memset(1), context)
        second = make("cuGraphAddMemsetNode", graph, byref(c_uint64(first)), 1, memset(2), context)
        executable = make("cuGraphInstantiateWithFlags", graph, 0)
        late = make("cuGraphAddMemsetNode", graph, None, 0, memset(9), context)
        seen = [launched()]
        call("cuGraphExecMemsetNodeSetParams", executable, second, memset(3), context)
        seen.append(launched())
        call("cuGraphNodeSetEnabled", executable, second, 0)
        seen.append(launched())
        other, node = make("cuGraphCreate", 0), byref(c_uint64())
        refused = [
            result("cuGraphNodeSetEnabled", executable, late, 0),
            result("cuGraphAddEmptyNode", node, other, byref(c_uint64(first)), 1),
        ]
        finish([seen, refused])
        """,
        flags=["--strict"],
    )
    assert job.result == [[2, 3, 1], [INVALID_VALUE, INVALID_VALUE]]


def test_the_roots_of_a_capture_are_the_first_nodes_of_its_branches():
    """XLA asks for them whenever it traces a library's call."""
    job = simulate("""
        start()
        origin, branch, graph = new_stream(), new_stream(), c_uint64()
        call("cuStreamBeginCapture_v2", origin, 2)
        wait(branch, origin)
        for stream in (origin, origin, branch):
            launch(stream)
        wait(origin, branch)
        launch(origin)
        call("cuStreamEndCapture", origin, byref(graph))
        nodes, roots = (c_uint64 * 4)(), (c_uint64 * 4)()
        call("cuGraphGetNodes", graph, nodes, byref(c_uint64(4)))
        call("cuGraphGetRootNodes", graph, roots, byref(c_uint64(4)))
        finish([root and list(nodes).index(root) + 1 for root in roots])
        """)
    assert job.result == [1, 3, 0, 0]


def test_a_host_function_runs_though_the_program_makes_no_further_call():
    job = simulate(
        """
        import threading
        start()
        ran = threading.Event()
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: ran.set())
        call("cuLaunchHostFunc", new_stream(), function, None)
        waited = ran.wait(timeout=60)
        call("cuCtxSynchronize")
        finish(waited)
        """,
        flags=["--strict"],
    )
    assert job.result is True
