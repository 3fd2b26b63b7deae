"""Guards notice each change that alters what a function computes, and no other."""

import argparse
import collections
import contextlib
import dataclasses
import datetime
import enum
import functools
import gc
import itertools
import logging
import os
import random
import sys
import time
import types
import weakref

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import gluon, nd
from nbtensor.gluon import nn
from nbtensor.gluon.tracing.guards import Guards

LIBRARIES = [argparse, collections, contextlib, dataclasses, datetime, enum, functools, itertools, logging, os, random]
PRELUDE = {module.__name__: module for module in [*LIBRARIES, sys, time, types]}
PRELUDE |= {"np": np, "mx": mx, "nd": nd, "nn": nn, "gluon": gluon, "Box": types.SimpleNamespace}


def program(source, **names):
    """The globals of a user's script that defines `f`. A bar stands for a line break."""
    namespace = {"__name__": "script", **PRELUDE, **names}
    exec(source.replace("|", "\n"), namespace)
    return namespace


def traced(function, *constants):
    guards = Guards(function, *constants)
    function(*constants)
    return guards, guards.settle()


def python_calls(function):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls


NET = (
    "class N(nn.HybridBlock):| k = 1| def forward(self, x): return x * {}|n = N()|f = lambda: n(nd.ones(1)).asscalar()|"
)
CHANGES = [
    ("k = 1|f = lambda: k", "k = 2", "k"),
    ("k = 1|f = lambda: k", "k = 1.0", "k"),
    ("k = 0.0|f = lambda: k", "k = -0.0", "k"),
    ("k = 1|f = lambda: [k for _ in 'a']", "k = 2", "k"),
    ("k = 1|def g(): return k|f = lambda: g()", "k = 2", "k"),
    ("k = 1|f = lambda g=lambda: k: g()", "k = 2", "k"),
    ("def make(k):| def put(v):|  nonlocal k; k = v| return lambda: k, put|f, put = make(1)", "put(2)", "k"),
    ("c = argparse.Namespace(k=1)|f = lambda: c.k", "c.k = 2", "c.k"),
    ("c = Box(d=Box(k=1))|def g(x): return x.k|f = lambda: g(c.d)", "c.d.k = 2", "c.d.k"),
    ("c = Box()|f = lambda: getattr(c, 'k', 1)", "c.k = 2", "c.k"),
    ("c = Box()|f = lambda: hasattr(c, 'k')", "c.k = 2", "c.k"),
    ("c = Box()|def f():| try: return c.k| except AttributeError: return 1", "c.k = 2", "c.k"),
    ("c = Box(k1=1); i = 1|f = lambda: getattr(c, f'k{i}')", "c.k1 = 2", "c.k1"),
    ("c = [Box(k=1)]|f = lambda: getattr(c[0], 'k')", "c[0].k = 2", "c[0].k"),
    ("c = Box(k=1)|f = lambda: dict(vars(c))", "c.k = 2", "c.k"),
    ("c = types.ModuleType('config'); c.k = 1|f = lambda: c.k", "c.k = 2", "c.k"),
    ("class C: k = 1|f = lambda: C.k", "C.k = 2", "C.k"),
    ("class C: k = 1|c = C()|f = lambda: c.k", "c.k = 2", "c.k"),
    ("class B: k = 1|class C(B): pass|c = C()|f = lambda: c.k", "C.k = 2", "C.k"),
    ("class C: __slots__ = 'k',|c = C(); c.k = 1|f = lambda: c.k", "c.k = 2", "c.k"),
    ("class C:| @property| def k(self): return self.j|c = C(); c.j = 1|f = lambda: c.k", "c.j = 2", "c.j"),
    ("class C:| def go(self): return self.k|c = C(); c.k = 1|f = c.go", "c.k = 2", "self.k"),
    ("class C:| def go(self): return 1|c = C()|f = lambda: c.go()", "c.go = lambda: 2", "c.go"),
    ("class C:| def __call__(self): return self.k|f = C(); f.k = 1", "f.k = 2", "the function.k"),
    ("class C:| def __init__(self): self.j = k|k = 1|f = lambda: C().j", "k = 2", "k"),
    ("class C:| @classmethod| def go(cls): return cls.k|C.k = 1|f = C.go", "C.k = 2", "C.k"),
    ("class B:| def go(s): return k|class C(B):| def go(s): return super().go()|k = 1|f = C().go", "k = 2", "k"),
    ("class C:| def __getitem__(s, i): return k| def go(s): return s[0]|k = 1|f = C().go", "k = 2", "k"),
    ("class C(dict): __getattr__ = dict.__getitem__|c = C(k=1)|f = lambda: c.k", "c['k'] = 2", "c"),
    ("@dataclasses.dataclass|class C: k: int = 1|c = C()|f = lambda: dataclasses.asdict(c)", "c.k = 2", "c.k"),
    ("c = Box(k=1)|f = functools.partial(lambda c: c.k, c=c)", "c.k = 2", "the function['c'].k"),
    ("k = 1|@contextlib.contextmanager|def g(): yield k|def f():| with g() as j: return j", "k = 2", "k"),
    ("def g(): return 1|f = lambda: g()", "g.__code__ = (lambda: 2).__code__", "g"),
    ("k = 1|g = functools.lru_cache(0)(lambda: k)|f = lambda: g()", "k = 2", "k"),
    ("c = Box(k=[1, 1])|f = lambda: (c.k[0], [*vars(c).values()])", "c.k[1] = 2", "c.k"),
    ("class C:| def add(s): return k|k = 1; c = [C()]|f = lambda: c[0].add()", "k = 2", "k"),
    ("import threading; c = threading.local(); c.k = 1|f = lambda: c.k", "c.k = 2", "c.k"),
    ("c = collections.ChainMap({'k': 1})|f = lambda: c['k']", "c['k'] = 2", "c.maps[0]"),
    ("import scipy.sparse as sp; c = sp.eye(2).tocsr()|f = lambda: c.sum()", "c.data[0] = 2", "c.data"),
    ("def f(): return f.k|f.k = 1", "f.k = 2", "f.k"),
    ("c = [1, 2]|f = lambda: sum(c)", "c[1] = 3", "c"),
    ("c = [1, 2]|f = lambda: c[-1]", "c.append(3)", "c[-1]"),
    ("c = ([1],)|f = lambda: c[0][0]", "c[0][0] = 3", "c[0]"),
    ("c = {1}|f = lambda: 2 in c", "c.add(2)", "c"),
    ("c = {'a': 1}|f = lambda: [*c.items()]", "c['b'] = c.pop('a')", "c"),
    ("c = {}|f = lambda: c.get('k', 1)", "c['k'] = 2", "c['k']"),
    ("c = {'k': 1}|f = lambda get=c.get: get('k')", "c['k'] = 2", "get"),
    ("c = dict.fromkeys(range(9999))|f = lambda: len(c)", "c[-1] = 0", "len(c)"),
    ("c = [0] * 9999|f = lambda: c[77]", "c[77] = 1", "c[77]"),
    ("c = np.ones(9)|f = lambda: c.sum()", "c[3] = 2", "c"),
    ("c = np.ones(10**6)|f = lambda: c.shape", "c.shape = 1000, 1000", "c"),
    ("s = mx.lr_scheduler.PolyScheduler(9)|f = lambda: s(0)", "s = mx.lr_scheduler.PolyScheduler(9, 1)", "s"),
    ("t = gluon.Trainer([gluon.Parameter()], 'sgd')|f = lambda: t.learning_rate", "t.set_learning_rate(3)", None),
    ("p = gluon.Parameter()|f = lambda: p.lr_mult", "p.lr_mult = 2", "p.lr_mult"),
    ("a = nd.ones(1)|f = lambda: a.asscalar()", "a = nd.zeros(1)", "a"),
    ("a = nd.ones(1)|f = lambda: a is None", "a = None", "a"),
    (NET.format("self.k"), "n.k = 2", "n.k"),
    (NET.format("self.k"), "N.k = 2", "N.k"),
    (NET.format("k") + "k = 1", "k = 2", "k"),
    (NET.format("self.c.k") + "n.c = Box(k=1)", "n.c.k = 2", "n.c.k"),
    (NET.format("getattr(self, 'c' * self.k)[0]") + "n.c = [1]", "n.c[0] = 2", "n.c"),
    (NET.format("k") + "k = 1; inner = n; n = nn.Sequential(); n.add(inner)", "k = 2", "k"),
    (NET.format("1") + "k = 1; n = nn.HybridLambda(lambda F, x: x * k)", "k = 2", "k"),
    (NET.format("1") + "n = nn.Sequential()", "n.add(nn.Activation('tanh'))", "n"),
]


@pytest.mark.parametrize(("source", "change", "name"), CHANGES)
def test_a_change_of_the_result_is_noticed(source, change, name):
    script = program(source)
    guards, reason = traced(script["f"])
    before = repr(script["f"]())
    assert reason is None
    assert guards.hold()
    exec(change, script)
    assert not guards.hold()
    assert not guards.hold()
    assert repr(script["f"]()) != before
    assert guards.what_changed() == (name or "t.learning_rate")


@pytest.mark.parametrize(
    ("source", "change"),
    [
        ("k = 1e3|f = lambda: k", "k = float('1000')"),
        ("k = float('nan')|f = lambda: k", "k = float('nan')"),
        ("k = [np.float32(2)]|f = lambda: sum(k)", "k[0] = np.float32(2)"),
        ("c = Box(k=1); k = 1|f = lambda: c.k", "k = 2"),
        ("c = Box(k=1, epoch=0, data=np.ones(10**6))|f = lambda: c.k", "c.epoch = 1"),
        ("c = {'k': 1, 'it': iter('ab')}|f = lambda: c['k']", "c['epoch'] = 1"),
        (
            "class D:| def __getitem__(s, i): return s.x[i]|d = D(); d.k = 1; d.x = [0] * 9999|f = lambda: d.k",
            "d.x = 0",
        ),
        ("log = []|f = lambda: log.append(len('a'))", "log.clear()"),
        ("c = Box(log={'a': []})|f = lambda: c.log['a'].append(1)", "c.log = {}"),
        ("n = 0|def f():| global n; n += 1", "n = 0"),
        ("def make(n):| def f():|  nonlocal n; n += 1| return f|f = make(0)", "f()"),
        ("n = [0]|def f(): n[0] += 1", "n[0] = 0"),
        ("n = collections.Counter(); k = 'a'|def f(): n[k] += 1", "n.clear()"),
        ("c = Box(n=0, k=1)|def f(): c.n += c.k", "c.n = 0"),
        ("log = logging.getLogger('a')|f = lambda: (log.debug('a'), print(end='', file=sys.stderr))", "log.debug('b')"),
        ("r = np.random.default_rng(0); on = False|f = lambda: on and r.random()", "r.random()"),
        ("E = enum.Enum('E', 'a b'); e = E.a|f = lambda: e is E.b", "E.b.value"),
        ("f = lambda: nd.random.uniform(shape=2) * np.sqrt(np.float32(2))", "np.random.rand()"),
        ("d = nn.Dense(2); d.initialize()|f = lambda: d(nd.ones((1, 3)))", "nn.Dense(3).k = 1; f()"),
    ],
)
def test_other_changes_and_tallies_do_not_count(source, change):
    script = program(source)
    guards, reason = traced(script["f"])
    exec(change, script)
    assert reason is None
    assert guards.hold()
    assert python_calls(guards.hold) == ["hold"]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("f = lambda: random.random()", "draws from random"),
        ("f = lambda: np.random.rand()", "draws from np.random"),
        ("r = random.Random(0)|f = lambda: r.random()", "draws from r"),
        ("c = Box(r=np.random.default_rng(0))|f = lambda: c.r.normal()", "draws from c.r"),
        ("draw = np.random.RandomState(0).rand|f = lambda: draw()", "draws from draw"),
        ("f = lambda: time.time()", "clock"),
        ("def f():| from time import perf_counter| return perf_counter()", "clock"),
        ("f = lambda: datetime.datetime.now()", "clock"),
        ("f = lambda: os.urandom(1)", "urandom"),
        ("f = lambda: np.loadtxt(['1'])", "reads a file"),
        ("f = lambda: eval('1')", "eval"),
        ("c = itertools.count()|f = lambda: next(c)", "iterator c"),
        ("c = (i for i in range(9))|f = lambda: next(c)", "iterator c"),
        ("c = mx.io.NDArrayIter(np.ones((9, 2)))|f = lambda: c.next()", "c."),
        ("c = [1, 2]|f = lambda: c.pop()", "changes c"),
        ("c = []|def f(): c.append(1); return len(c)", "changes len(c)"),
        ("c = Box(n=0)|def f(): c.n += 1; return c.n > 100", "changes c.n"),
        ("n = [0]|def g(): return n[0]|def f(): n[0] += 1; return g()", "changes n[0]"),
        ("class N(nn.Block):| n = 0| def forward(s): s.n += 1; return s.n|m = N()|f = lambda: m()", "changes m.n"),
        ("class C(list): __len__ = None|c = C()|f = lambda: c is None", "c, which cannot be inspected"),
        ("import contextvars; c = contextvars.ContextVar('c', default=1)|f = lambda: c.get()", "ContextVar"),
        ("c = np.ones(10**6)|f = lambda: c[5]", "array c"),
        ("c = [0] * 9999; i = 1|f = lambda: c[i]", "too many items"),
        ("d = nn.Flatten(); d.register_forward_hook(lambda *_: 0)|f = lambda: d(nd.ones(2))", "hook"),
    ],
)
def test_what_cannot_be_replayed_is_named(source, words):
    assert words in traced(program(source)["f"])[1]


def test_a_value_that_is_filled_in_once_costs_one_more_trace():
    function = program("c = Box(k=None)|def f():| if c.k is None: c.k = 2| return c.k")["f"]
    assert [(reason, guards.hold()) for guards, reason in (traced(function), traced(function))] == [
        (None, False),
        (None, True),
    ]


def test_arguments_and_the_environment_are_watched(monkeypatch):
    options = types.SimpleNamespace(k=1)
    by_argument, by_environment = traced(lambda c: c.k, options)[0], traced(lambda: os.getenv("SCALE"))[0]
    assert by_argument.hold()
    assert by_environment.hold()
    options.k = 2
    monkeypatch.setenv("SCALE", "2")
    assert not by_argument.hold()
    assert not by_environment.hold()


def test_plain_arguments_need_no_guard_and_their_arrays_are_not_kept():
    arrays = [nd.ones(1)]
    guards, reason = traced(lambda *_: 0, 1, 2.5, "a", None, {"x": arrays})
    reference = weakref.ref(arrays.pop())
    assert reason is None and guards.hold() and reference() is None


def test_an_installed_model_counts_with_its_helpers(monkeypatch):
    module = types.ModuleType("zoo")
    module.__file__ = "/lib/site-packages/zoo.py"
    monkeypatch.setitem(sys.modules, "zoo", module)
    module.Block = nn.Block
    exec("k = 1\ndef g(): return k\nclass N(Block):\n def forward(self): return g()", vars(module))
    net = module.N()
    guards, _ = traced(lambda: net())
    assert guards.hold()
    module.k = 2
    assert not guards.hold()


def test_which_arrays_are_watched():
    script = program("d = nn.Dense(2); d.initialize(); c = [nd.ones((1, 2))]; b = nd.ones(1)|f = lambda: d(c[0])")
    guards, _ = traced(script["f"])
    assert guards.watches(script["c"][0])
    assert guards.watches(script["d"].weight.data())
    assert not guards.watches(script["b"])


def test_a_dropped_model_dies_at_once():
    script = program(NET.format("self.k * self.j") + "n.j = 2; n.inner = nn.Dense(2)")
    guards, _ = traced(script["f"])
    references = [weakref.ref(script["n"]), weakref.ref(script["n"].inner.weight)]
    gc.disable()
    try:
        script["n"] = None
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
    assert not guards.hold()
