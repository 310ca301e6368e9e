"""`optimizer` needs only an `Optimization`, which any loop can fill in."""

import peft
import torch

from hf_safe_save.backends import Setup, find_backend
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.formats.optimizer_index import read_index
from hf_safe_save.optimizer.live import Optimization, live_optimizer
from hf_safe_save.optimizer.load import StateLoader
from hf_safe_save.optimizer.save import save_state
from support import ranks


def plain_loop():
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(4, 3))
    model = peft.get_peft_model(layers, peft.LoraConfig(r=2, target_modules=["0"]))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    return Optimization(
        model=model,
        backend=find_backend(model, Setup()),
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        grad_scaler=None,
        engine=None,
        optimizer_option="adamw_torch",
        batch_size=1,
        global_batch=1,
        steps_per_epoch=None,
        groups_by_length=False,
    )


def two_steps(loop):
    for _ in range(2):
        loop.model(torch.ones(1, 4)).square().sum().backward()
        loop.optimizer.step()
        loop.scheduler.step()
        loop.optimizer.zero_grad()
    return [parameter.tolist() for parameter in loop.model.parameters()]


def test_a_plain_loop_goes_on_bit_for_bit(tmp_path):
    def job():
        first, second = plain_loop(), plain_loop()
        halfway = two_steps(first)
        save_state(Coordinator(), live_optimizer(first), tmp_path, {}, step=2, run_id="run", writes=True)
        lost = StateLoader(live_optimizer(second), tmp_path, read_index(tmp_path)).load()
        return halfway, two_steps(first), two_steps(second), lost

    halfway, unbroken, resumed, lost = ranks.run(1, job)[0].value
    assert resumed == unbroken != halfway
    assert lost == []
