from collections import OrderedDict, UserDict, namedtuple

import pytest
import torch

from labkit.base.trees import map_tensors, named_tensors, tensors_in

Pair = namedtuple("Pair", "first second")


class Stack(list):
    pass


class Box:
    def __init__(self, *parts):
        self.parts = parts


torch.utils._pytree.register_pytree_node(Box, lambda box: (box.parts, None), lambda parts, _: Box(*parts))


@pytest.mark.parametrize(
    ("make", "paths"),
    [
        (lambda a, b: (a, [None, {"b": b}]), ["[0]", "[1][1]['b']"]),
        (Pair, ["[0]", "[1]"]),
        (lambda a, b: torch.return_types.max((a, b)), ["[0]", "[1]"]),
        (lambda a, b: Stack([a, b]), ["[0]", "[1]"]),
        (lambda a, b: UserDict(z=a, y=OrderedDict(x=b)), ["['z']", "['y']['x']"]),
        (Box, ["[0]", "[1]"]),
    ],
)
def test_every_kind_of_container_is_walked_in_one_order(make, paths):
    tree = make(torch.tensor(1), torch.tensor(2))
    assert named_tensors(tree) == dict(zip(paths, [1, 2], strict=True))
    negated = map_tensors(torch.neg, tree)
    assert tensors_in(negated) == [-1, -2]
    assert type(negated) is (dict if isinstance(tree, UserDict) else type(tree))


def test_a_container_without_tensors_is_passed_on_as_it_is():
    size, options = torch.Size([2]), UserDict(a=1)
    mapped = map_tensors(torch.neg, [size, options])
    assert mapped[0] is size and mapped[1] is options
