"""The runtime and the linker on every target, with a handwritten Program."""

import sys

import pytest
from support.c_programs import HOST, TOOLCHAINS, run_c
from support.programs import create_counting_program

from tensorkiln.backends.cpu import targets
from tensorkiln.codegen.runtime import c_api
from tensorkiln.compiler.artifacts import EMITTERS
from tensorkiln.link.header import Function, generate_header
from tensorkiln.loader.files import write_file_atomically
from tensorkiln.loader.signature import Signature

PRELUDE = r"""
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include "count.h"
#define CHECK(x) if (!(x)) { printf("line %d", __LINE__); return 0; }

static int run_and_check(count_context *context, int tasks, int launches, int state) {
  int32_t in[] = {tasks, launches}, out[100];
  const void *inputs[] = {in};
  void *outputs[] = {out};
  int code = count_run(context, inputs, outputs);
  for (int t = 0; t < 100 && !code; t++)
    if (out[t] != (t < tasks ? launches * (t + 7 + state) : 0)) return -1;
  return code;
}
"""
CALLER = (
    PRELUDE
    + r"""
static char memory[COUNT_MEMORY_BYTES + 1] __attribute__((aligned(COUNT_MEMORY_ALIGNMENT)));

static void *check_contexts(void *unused) {
  for (int threads = 0; threads < 6; threads++) {
    count_context *context = count_create(threads);
    CHECK(context);
    for (int tasks = 0; tasks <= 100; tasks++) CHECK(run_and_check(context, tasks, 20, 5 + tasks) == 0);
    count_reset(context);
    usleep(10000); /* lets the workers block */
    CHECK(run_and_check(context, 100, 200, 5) == 0);
    CHECK(!strcmp(count_error(run_and_check(context, 101, 1, 0)), "too many tasks"));
    count_destroy(context);
  }
  count_destroy(0);
  memset(memory, 0xAB, sizeof memory);
  CHECK(!count_init(memory + 1));
  CHECK(run_and_check(count_init(memory), 33, 2, 5) == 0);
  CHECK(memory[COUNT_MEMORY_BYTES] == (char)0xAB);
  printf("ok");
  return unused;
}

int main(void) {
  pthread_t thread;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 64 << 10);
  return pthread_create(&thread, &attributes, check_contexts, 0) || pthread_join(thread, 0);
}
"""
)
FORK_CALLER = (
    PRELUDE
    + r"""
#include <dirent.h>

static count_context *started, *idle, *busy, *discarded;
static volatile int is_done;

static int count_threads(void) {
  int count = -2;
  DIR *tasks = opendir("/proc/self/task");
  while (readdir(tasks)) count++;
  closedir(tasks);
  return count;
}

static void *run_until_done(void *unused) {
  while (!is_done) run_and_check(busy, 100, 1000, 0);
  return unused;
}

static int check_descendants(int depth) {
  int status;
  if (fork()) return wait(&status) > 0 && status == 0;
  alarm(20);
  if (depth == 3) count_destroy(discarded); /* without a run in this process */
  if (depth != 2) { /* this generation leaves the contexts untouched */
    count_context *contexts[] = {count_create(3), started, idle, busy};
    for (int index = 0; index < 4; index++) {
      int thread_count = count_threads();
      count_reset(contexts[index]);
      if (run_and_check(contexts[index], 100, 50, 5) || count_threads() != thread_count + 2) _exit(1);
    }
    if (depth == 1) {
      for (int index = 0; index < 4; index++) count_destroy(contexts[index]);
      _exit(0);
    }
  }
  _exit(!check_descendants(depth - 1));
}

int main(void) {
  pthread_t thread;
  started = count_create(3), idle = count_create(3), busy = count_create(3), discarded = count_create(3);
  CHECK(run_and_check(started, 100, 50, 5) == 0 && run_and_check(discarded, 100, 50, 5) == 0);
  pthread_create(&thread, 0, run_until_done, 0);
  usleep(10000);
  CHECK(check_descendants(3));
  is_done = 1;
  pthread_join(thread, 0);
  CHECK(run_and_check(started, 100, 50, 6) == 0);
  count_destroy(started), count_destroy(idle), count_destroy(busy), count_destroy(discarded);
  printf("ok");
}
"""
)


def write_library(directory, target=HOST, kind=".so", cpu=None, name="count"):
    program, path = create_counting_program(targets.get_target(target, cpu)), directory / f"{name}{kind}"
    runtime = c_api.add_runtime(program, name, {f"{name}_run": "entry"})
    write_file_atomically(path, *EMITTERS[kind](program, runtime, path.name))
    path.with_suffix(".h").write_text(generate_header(program, name, [Function("", "main", Signature((), ()), ())]))
    return path


@pytest.mark.parametrize("kind", [".so", ".a"])
@pytest.mark.parametrize("target", TOOLCHAINS)
def test_every_task_runs_once(tmp_path, monkeypatch, target, kind):
    monkeypatch.setattr(
        "tensorkiln.compiler.object_code._MIN_PARTITION_OPS", 1
    )  # so that functions call across objects
    assert run_c(tmp_path, CALLER, [write_library(tmp_path, target, kind)], target) == b"ok"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and fork")
@pytest.mark.parametrize("pid_mock", ["", "pid_t getpid(void) { return 1; }"], ids=["distinct_pids", "reused_pid"])
def test_descendants_of_a_fork_use_inherited_contexts(tmp_path, pid_mock):
    assert run_c(tmp_path, FORK_CALLER + pid_mock, [write_library(tmp_path, kind=".a")]) == b"ok"


def test_two_objects_in_one_cplusplus_program(tmp_path):
    libraries = [write_library(tmp_path, kind=".o", name=name) for name in ("count", "other")]
    source = CALLER.replace("count_destroy(0);", "other_destroy(other_create(2));")
    assert run_c(tmp_path, f'#include "other.h"\n{source}', libraries, compiler="g++") == b"ok"


@pytest.mark.parametrize(
    ("target", "cpu", "emulated", "is_supported"),
    [
        ("x86_64-linux", "x86-64-v3", "Nehalem", False),
        ("x86_64-linux", "x86-64-v2", "Nehalem", True),
        ("x86_64-linux", "znver3", "Haswell", True),
        ("x86_64-linux", "x86-64-v3", "Haswell,-abm", False),
        ("x86_64-linux", "x86-64-v3", "Haswell,-movbe", False),
        ("x86_64-linux", "x86-64-v4", "max", False),
        ("aarch64-linux", "cortex-a76", "cortex-a53", False),
        ("aarch64-linux", "cortex-a76", "cortex-a76", True),
        ("aarch64-linux", "neoverse-v2", "neoverse-n1", True),
        ("armv7-linux", "cortex-a7", "cortex-a9", False),
        ("armv7-linux", "cortex-a9", "cortex-a8", True),
        ("ppc64le-linux", "pwr9", "power8", False),
        ("ppc64le-linux", "pwr9", "power9", True),
    ],
)
def test_context_creation_fails_without_the_required_features(tmp_path, target, cpu, emulated, is_supported):
    source = '#include <stdio.h>\n#include "count.h"\nint main(void) { printf("%d", count_create(1) != 0); }'
    assert (
        int(run_c(tmp_path, source, [write_library(tmp_path, target, cpu=cpu)], target, cpu=emulated)) == is_supported
    )


@pytest.mark.parametrize("target", sorted(set(targets.TARGETS) - set(TOOLCHAINS)))
def test_objects_for_other_linkers_contain_the_weights(tmp_path, target):
    content = write_library(tmp_path, target, ".o").read_bytes()
    weights = b"".join(
        create_counting_program(targets.get_target(target)).weights.iterate_chunks(targets.get_target(target))
    )
    assert weights in content
    assert b"the start of the blob" not in content
    assert (b"malloc" in content) == (target != "thumbv7em-none")
