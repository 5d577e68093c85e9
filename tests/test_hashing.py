import json

import msgspec
import xxhash
from hypothesis import example, given
from hypothesis import strategies as st

from tokprep.hashing import quick_fingerprint

TOKENS = st.text(st.sampled_from('\\"u0 ,:\n\x00\x1f\x7fé\uffff😀') | st.characters(codec="utf-8"), max_size=5)


@given(vocabulary=st.dictionaries(TOKENS, st.integers(0, 1 << 20)), merges=st.lists(st.tuples(TOKENS, TOKENS)))
@example(vocabulary={"😀": 0, "\uffff": 1, '\\"': 2, "\\u00e9": 3, "\x00": 4}, merges=[("\\", '"'), ("\x7f", "\\\\")])
def test_the_quick_fingerprint_is_that_of_the_standard_library_s_json(vocabulary, merges):
    model = {"vocab": vocabulary, "merges": merges, "dropout": None, "fuse_unk": False}
    saved = msgspec.Raw(json.dumps(merges, ensure_ascii=False, indent=2).encode())
    expected = xxhash.xxh3_128_hexdigest(json.dumps(model, sort_keys=True).encode())
    assert quick_fingerprint(model) == quick_fingerprint(model | {"merges": saved}) == expected
