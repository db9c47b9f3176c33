"""Loops that leak in different ways. Usage: leaky_loops.py LOOP[,VARIABLE=VALUE...]..."""

import faulthandler
import gc
import threading
import warnings

import torch
import torch._dynamo.testing
from IPython.core.interactiveshell import InteractiveShell
from support import forks
from torch import nn

STEPS = 12
WIDTH = 512


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.down(self.up(x).relu())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Mlp() for _ in range(2))
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def setup():
    model = Net().cuda()
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def batch():
    return torch.ones(2048, WIDTH).cuda()


def update(optimizer, loss, **options):
    loss.backward(**options)
    optimizer.step()
    optimizer.zero_grad()


def outputs_in_a_list():
    model, optimizer = setup()
    history = []
    for _ in range(STEPS):
        output = model(batch())
        update(optimizer, output.sum())
        history.append(output)


def beside_a_workspace():
    """As a line's first matrix product leaves cuBLAS's workspace beside its result."""
    model, optimizer = setup()
    history, workspaces = [], []
    for step in range(STEPS):
        made = [torch.empty(mib << 18, device="cuda") for mib in ((4,) if step else (4, 32))]
        history.append(made.pop(0))
        workspaces += made
        update(optimizer, model(batch()).sum())


def in_a_thread():
    thread = threading.Thread(target=outputs_in_a_list)
    thread.start()
    thread.join()


def side_metric():
    model, optimizer = setup()
    total = 0
    for _ in range(STEPS):
        update(optimizer, model(batch()).sum())
        total += model(batch()).mean()


def losses_with_their_graphs():
    model, optimizer = setup()
    metrics = {"side": []}
    for _ in range(STEPS):
        update(optimizer, model(batch()).sum())
        metrics["side"].append(model(batch()).mean())


class Recorder:
    def __init__(self):
        self.activations = []

    def save(self, _module, _inputs, output):
        self.activations.append(output)


def hooks_in_evaluation():
    model, recorder = Net().cuda(), Recorder()
    for layer in model.layers:
        layer.up.register_forward_hook(recorder.save)
    with torch.no_grad():
        for _ in range(2 * STEPS):
            model(batch())


class Result:
    def __init__(self, output):
        self.output, self.callback = output, self.__init__


def reference_cycle():
    gc.disable()
    model, optimizer = setup()
    for _ in range(STEPS):
        update(optimizer, Result(model(batch())).output.sum())


def recurrent_state():
    model, optimizer = setup()
    state = batch()
    for _ in range(STEPS):
        state = (state + batch()).tanh().requires_grad_()
        loss = model(state).sum()
        update(optimizer, loss, retain_graph=True)


def validation_with_gradients():
    model, total = Net().cuda(), 0
    for _ in range(2 * STEPS):
        loss = model(batch()).mean()
        total = total + loss


def small_views():
    model, optimizer = setup()
    firsts = []
    for _ in range(STEPS):
        output = model(batch())
        update(optimizer, output.sum())
        firsts.append(output.detach()[0, 0])


def concatenation():
    model, optimizer = setup()
    predictions = batch()
    for _ in range(2 * STEPS):
        output = model(batch())
        update(optimizer, output.sum())
        predictions = torch.cat([predictions, output.detach()])


def kept_exceptions():
    def attempt():
        output = model(batch())
        update(optimizer, output.sum())
        raise ValueError

    model, optimizer = setup()
    errors = []
    for _ in range(STEPS):
        try:
            attempt()
        except ValueError as error:
            errors.append(error)


def gradients_among_odd_tensors():
    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            raise SystemExit("the search called a subclass")

    def unpack(_):
        raise SystemExit("the search called a hook")

    model, optimizer = setup()
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach(), unpack):
        _packed = model(batch())
    with torch._subclasses.FakeTensorMode():
        _fake = torch.ones(1, device="cuda")
    _others = batch().as_subclass(Watched), torch.ones(2).to_sparse(), nn.UninitializedParameter()
    warnings.simplefilter("error")
    gradients = []
    for _ in range(STEPS):
        inputs = batch().requires_grad_()
        update(optimizer, model(inputs).sum())
        gradients.append(inputs.grad)


def notebook():
    shell = InteractiveShell(user_ns=dict(globals()))
    shell.run_cell("model, optimizer = setup()\nkept = []").raise_error()
    loop = """for _ in range(STEPS):
        kept.append(batch() + 1)
        update(optimizer, model(batch()).sum())"""
    shell.run_cell(loop).raise_error()


def failures_under_the_gil():
    """A storage is allocated with the GIL held, and freed with it too."""

    def churn():
        while not done.is_set():
            torch.UntypedStorage(512, device="cuda")

    faulthandler.dump_traceback_later(120, exit=True)
    batch()
    done = threading.Event()
    threading.Thread(target=churn).start()
    failures = 0
    try:
        raise ValueError
    except ValueError:
        for doublings in range(5):
            try:
                torch.UntypedStorage(1 << 35 + doublings, device="cuda")
            except torch.OutOfMemoryError:
                failures += 1
    done.set()
    print(failures)


def compiled_step():
    """Prints what the compiler made of a function with one break of its own."""

    def train_step(inputs):
        hidden = model(inputs)
        torch._dynamo.graph_break()
        return hidden + 1

    model, counter, history = Net().cuda(), torch._dynamo.testing.CompileCounter(), []
    compiled = torch.compile(train_step, backend=counter)
    with torch.no_grad():
        for _ in range(STEPS):
            history.append(compiled(batch()))
    print([counter.frame_count, torch._dynamo.utils.counters["frames"]["total"]])


if __name__ == "__main__":
    forks.serve(globals())
