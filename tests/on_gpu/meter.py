"""Times the pauses of a run, and watches the memory that the driver reports, which includes NCCL's."""

import statistics
import threading
import time

import psutil
import torch
import transformers

from support.writer import join_writer


class Meter(transformers.TrainerCallback):
    """As a callback, it measures from the end of a step that saves to the start of the next."""

    def __init__(self, device):
        self._device, self._pauses, self._rises, self._sampler = device, [], [], None

    def cost(self):
        return {"pause": statistics.median(self._pauses), "memory": max(self._rises)}

    def on_step_end(self, args, state, control, **kwargs):
        if control.should_save and not control.should_training_stop:
            # The pause is for saves that are far enough apart.
            join_writer()
            if torch.distributed.is_initialized():
                torch.distributed.barrier()
            self.start()

    def on_step_begin(self, args, state, control, **kwargs):
        if self._sampler:
            self.stop()

    def around(self, function, *, is_pause=True):
        def measured(*args, **kwargs):
            self.start()
            try:
                return function(*args, **kwargs)
            finally:
                self.stop(is_pause)

        return measured

    def start(self):
        if self._device == "cuda":
            torch.cuda.synchronize()
            # Otherwise what a save allocates would come, unseen, out of torch's cache.
            torch.cuda.empty_cache()
        self._samples, self._done = [self._used()], threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)
        self._sampler.start()
        self._started = time.perf_counter()

    def stop(self, is_pause=True):
        self._pauses += [time.perf_counter() - self._started] * is_pause
        self._done.set()
        self._sampler.join()
        self._sampler = None
        self._rises.append(max(*self._samples, self._used()) - self._samples[0])

    def _sample(self):
        while not self._done.wait(0.005):
            self._samples.append(self._used())

    def _used(self):
        if self._device == "cpu":
            return psutil.Process().memory_info().rss
        free, total = torch.cuda.mem_get_info(0)
        return total - free
