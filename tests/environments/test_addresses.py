"""The rules alone. No connection is made and no name is looked up."""

import httpx
import pytest

from tooltune.rollout.errors import ToolError
from tooltune.rollout.tools.addresses import is_blocked, is_public, parse_url, require_public
from tooltune.rollout.tools.web import ANSWER_SITES


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1", "100.64.0.1", "224.0.0.1"),
        *("255.255.255.255", "::1", "::", "fe80::1", "fd00::1", "fec0::1", "ff02::1", "::ffff:10.0.0.1"),
        *("::10.0.0.1", "64:ff9b::10.0.0.1", "2002:a00:1::"),
    ],
)
def test_private_addresses_are_not_public(address):
    assert not is_public(address)


@pytest.mark.parametrize(
    "address", ["93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34", "64:ff9b::5db8:d822"]
)
def test_public_addresses(address):
    assert is_public(address)


def test_one_private_address_refuses_the_host_unless_it_is_allowed_with_its_port():
    url, mixed = httpx.URL("http://wiki.example:8080/"), ["93.184.216.34", "10.0.0.1"]
    require_public(url, mixed[:1], [])
    require_public(url, mixed, ["Wiki.example:8080"])
    for allowed in ([], ["wiki.example"]):
        with pytest.raises(ToolError, match="not a public address"):
            require_public(url, mixed, allowed)


@pytest.mark.parametrize(
    "url",
    [
        "https://HuggingFace.co/datasets/a",
        "https://huggingface.co.:443//datasets/a",
        "https://huggingface.co/%64atasets/a",
        "https://huggingface.co/models/../datasets/a",
        "https://mirror.example/?page=huggingface.co%2Fspaces",
    ],
)
def test_the_block_list_sees_through_other_spellings(url):
    with pytest.raises(ToolError, match="block list"):
        parse_url(url, ANSWER_SITES)


def test_the_block_list_leaves_other_pages():
    assert not is_blocked("https://huggingface.co/docs/datasets", ANSWER_SITES)
    assert is_blocked("https://a.example/b", ["https://a.example"])


@pytest.mark.parametrize(
    "url",
    ["file:///notes.txt", "ftp://a.example", "a.example", "http://", "http://u:p@a.example", "http://a:99999", "\0"],
)
def test_only_plain_web_addresses_are_taken(url):
    with pytest.raises(ToolError):
        parse_url(url, [])
