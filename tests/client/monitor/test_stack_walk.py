import subprocess
import sys

from collector.client.monitor.frames import stack_of

# Each collection on the sampler's thread lets the job go on, as a slow finalizer or a switch of the GIL would.
JOB = """
import gc, sys, threading, time
from collector.client.monitor.frames import stack_of

def descend(depth, *padding):
    return descend(depth - 1, (), ()) if depth else time.sleep(0)

def other(depth):
    a = b = c = d = e = (depth,)
    return other(depth - 1) if depth else time.sleep(0)

def sample():
    for _ in range(300):
        stacks.append(stack_of(job))

def pause(phase, info):
    if threading.get_ident() != job:
        time.sleep(0.0001)

job, stacks = threading.get_ident(), []
gc.callbacks.append(pause)
gc.set_threshold(5, 10**6, 10**6)
sampler = threading.Thread(target=sample)
sampler.start()
while sampler.is_alive():
    descend(30)
    other(17)
assert len(stacks) == 300 and gc.isenabled()
assert all(stack[0][0].co_name == "<module>" for stack in stacks)
"""


def test_a_collection_while_a_stack_is_read_does_not_crash_the_job():
    done = subprocess.run([sys.executable, "-c", JOB], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_thread_that_has_ended_has_no_stack():
    assert stack_of(None) == []
