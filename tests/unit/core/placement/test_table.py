from gpuslice.core.placement.placer import Placer
from gpuslice.core.state.claim import Resources
from gpuslice.core.state.ledger import Ledger
from gpuslice.core.state.node import Node
from tests.builders import GI, find, node, portion, request, sized
from tests.unit.core.placement.fleets import placer_of


def test_it_forgets_the_kinds_and_sizes_of_nodes_that_have_gone():
    placer = Placer(ledger := Ledger())
    for size in range(80, 7, -1):
        ledger.set_node(f"n{size + 1}", None)
        ledger.set_node(
            name := f"n{size}", node(name, [{"totalMiB": size * GI, "usableMiB": size * GI, "model": name}])
        )
        ledger.set_lease(name, 100)
        fits = [
            find(placer, [name], request(sized(app=f"{gib}Gi"))).fitting().any() for gib in (size, size + 1)
        ]
        assert fits == [True, False]
    table = placer.table
    assert (table.sizes.values, table.models.values, len(table.kinds.values)) == ([0, 8 * GI], ["", "n8"], 2)


def test_a_node_with_no_gpus_can_join_between_two_rankings():
    placer, asked = placer_of([node("a"), node("b", [8 * GI])]), request(portion(0.5))
    before = find(placer, ["a", "b"], asked).best(Resources())
    placer.ledger.set_node("plain", Node("plain"))
    assert find(placer, ["a", "b", "plain"], asked).best(Resources()) == before


def test_an_offer_of_many_nodes_is_the_same_in_any_order_and_follows_a_replaced_node():
    placer = placer_of([node("a"), node("b")])
    placer.catch_up(0)

    def offered(*names):
        placer.catch_up(0)
        return sorted(placer.table.names(placer.table.mask_of_many(names)))

    assert offered("a", "b", "c") == offered("c", "b", "a") == ["a", "b"]
    assert offered("b") == ["b"]
    placer.ledger.set_node("b", None)
    assert offered("a", "b", "c") == ["a"]
    placer.ledger.set_node("d", node("d"))  # it gets the column that b had
    assert offered("a", "b", "c") == ["a"]
