import random
from ipaddress import IPv4Network

import dns.message
import dns.rcode
import pytest

from egressproxy.sandbox.names import AddressBook, Question


def test_a_name_keeps_its_address_and_the_address_leads_back_to_it():
    book = AddressBook()
    first, second = book.address("a.test"), book.address("b.test")
    assert book.address("a.test") == first != second
    assert (book.host(first), book.host(second)) == ("a.test", "b.test")


def test_an_address_that_was_never_handed_out_stays_an_address():
    assert AddressBook().host("198.19.0.1") == "198.19.0.1"


def test_endless_new_names_take_bounded_memory_and_never_share_an_address():
    book = AddressBook(IPv4Network("198.19.0.0/29"))
    addresses = [book.address(f"n{number}.test") for number in range(100)]
    assert len(set(addresses)) == 6
    assert [book.host(address) for address in addresses[-6:]] == [f"n{number}.test" for number in range(94, 100)]


def test_an_answer_matches_its_question_whatever_the_letter_case():
    query = dns.message.make_query("Docs.Example.TEST", "A")
    question = Question.parse(query.to_wire())
    answer = dns.message.from_wire(question.answer("198.19.0.7"))
    assert (question.name, question.type, question.wants_address) == ("docs.example.test", "A", True)
    assert query.is_response(answer)
    assert [record.address for record in answer.answer[0]] == ["198.19.0.7"]


@pytest.mark.parametrize(("kind", "group"), [("AAAA", "IN"), ("TXT", "IN"), ("A", "CH")])
def test_only_a_question_for_an_ipv4_address_wants_one(kind, group):
    assert not Question.parse(dns.message.make_query("a.test", kind, group).to_wire()).wants_address


def test_a_response_is_not_taken_for_a_question():
    assert Question.parse(dns.message.make_response(dns.message.make_query("a.test", "A")).to_wire()) is None


def test_a_damaged_question_is_dropped_or_answered_and_never_raises():
    generator, wire, answered = random.Random(4), dns.message.make_query("a.b.test", "A", use_edns=0).to_wire(), 0
    for _ in range(3000):
        damaged = bytearray(wire[: generator.randint(1, len(wire) + 20)])
        damaged[generator.randrange(len(damaged))] = generator.randrange(256)
        if question := Question.parse(bytes(damaged)):
            assert question.name.isascii()
            assert dns.message.from_wire(question.no_such_name()).rcode() == dns.rcode.NXDOMAIN
            answered += 1
    assert answered > 100
