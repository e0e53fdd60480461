"""cjson, cmsgpack, struct and bit, checked against Python's own."""

import json
import math
import random
import struct

import msgpack
import pytest


def document(rng, depth=0):
    kind = rng.randrange(6 if depth < 3 else 4)
    if kind == 0:
        return rng.choice([-1, 1]) * rng.getrandbits(rng.randrange(1, 44))
    if kind == 1:
        return rng.choice([True, False, round(rng.uniform(-1e3, 1e3), 5)])
    if kind in (2, 3):
        return "".join(rng.choices('ab/"\\\n\0\x7fé€😀', k=rng.choice([0, 3, 40, 300])))
    items = [document(rng, depth + 1) for _ in range(rng.choice([1, 3, 17 if depth else 2]))]
    return items if kind == 4 else {f"k\t{index}": item for index, item in enumerate(items)}


@pytest.mark.parametrize("seed", range(25))
def test_documents_cross_between_json_and_msgpack(lua, seed):
    value = [document(random.Random(seed))]
    for text in (json.dumps(value, indent=1), json.dumps(value, ensure_ascii=False)):
        packed = lua.text("cmsgpack.pack(cjson.decode(ARGV[1]))", text.encode())
        assert msgpack.unpackb(packed) == value
    encoded = lua.text("cjson.encode(cmsgpack.unpack(ARGV[1]))", msgpack.packb(value))
    assert json.loads(encoded) == value


def test_integers_take_msgpacks_shortest_form(lua):
    for bits in (5, 7, 8, 15, 16, 31, 32):
        for number in (2**bits - 1, 2**bits, -(2**bits), -(2**bits) - 1):
            assert lua.text(f"cmsgpack.pack({number})") == msgpack.packb(number)


@pytest.mark.parametrize(
    "number", [0.0, -0.0, 0.1, -1.5, 1712345678.125, 5e-324, 1e-40, 1 - 2**-30, 3e38, math.inf]
)
@pytest.mark.parametrize("layout", [">d", "<d", ">f", "<f"])
def test_floats(lua, layout, number):
    packed = struct.pack(layout, number)
    assert lua.text(f"struct.pack('{layout}', ARGV[1])", repr(number).encode()) == packed
    read = lua.text(f"('%.17g'):format((struct.unpack('{layout}', ARGV[1])))", packed)
    assert struct.pack(layout, float(read)) == packed


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("cjson.encode({{}, {1, nil, 3}, 1e15, 1/3})", b"[{},[1,null,3],1e+15,0.33333333333333]"),
        ("cjson.encode({0, -tonumber('0'), 0, true, 'true'})", b'[0,-0,0,true,"true"]'),
        ("cjson.encode({[2]='b', [1]='a', [3]={}})", b'["a","b",{}]'),
        ("cjson.encode({[3]='c'})", b'[null,null,"c"]'),
        ("cjson.encode({[0]='c'})", b'{"0":"c"}'),
        ("cmsgpack.pack({[3]='c'})", msgpack.packb({3: "c"})),
        ("cjson.encode({'a', {1}, x=1})", b'{"1":"a","2":[1],"x":1}'),
        ("cmsgpack.pack({'a', {1}, x=1})", msgpack.packb({1: "a", 2: [1], "x": 1})),
        ("cmsgpack.pack(nil, 1, {})", b"\xc0\1\x90"),
        (r"tostring(cmsgpack.unpack('\130\1\7\195\8')[1])", b"7"),
        ("""cjson.encode(cjson.decode('{"a":1,"b":[null],"a":2}'))""", b'{"a":2,"b":[null]}'),
        ("#cjson.encode(cjson.decode(('['):rep(999) .. (']'):rep(999))) .. ''", b"1998"),
        (r"type(cmsgpack.unpack(('\145'):rep(4000) .. '\1'))", b"table"),
        (r"tostring(#cmsgpack.unpack('\147\1\192\3'))", b"1"),
        ("tostring(cjson.null) .. tostring(getmetatable(cjson.null))", b"userdata: (nil)false"),
        ("cjson.encode(cjson.decode('[null, 0x1F, 012]'))", b"[null,31,12]"),
        ("cjson.encode({cmsgpack.unpack_one(cmsgpack.pack(1, 2, 3), 1)})", b"[2,2]"),
        ("cjson.encode({cmsgpack.unpack_limit(cmsgpack.pack(1, 2), 5)})", b"[-1,1,2]"),
        ("struct.pack('>bHl', -1, 258, -2)", struct.pack(">bHq", -1, 258, -2)),
        ("struct.pack('!4bisc2', 1, 2, 'a', 'xyz')", b"\1\0\0\0\2\0\0\0a\0xy"),
        (r"cjson.encode({struct.unpack('Bc0s>i3', '\2abc\0\255\255\254')})", b'["ab","c",-2,9]'),
        ("tostring(struct.size('!8bdh'))", b"18"),
        ("bit.tohex(255, -4) .. bit.tohex(-1) .. bit.tohex(bit.bswap(1))", b"00FFffffffff01000000"),
    ],
)
def test_expressions(lua, expression, expected):
    assert lua.text(expression) == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("cjson.decode('[1,]')", b"Expected value but found T_ARR_END at character 4"),
        ("cjson.decode('{\"a\" 1}')", b"Expected colon but found T_NUMBER at character 6"),
        ("cjson.decode('\"a')", b"found unexpected end of string at character 3"),
        ("cjson.decode('1 x')", b"Expected the end but found invalid token at character 3"),
        (r'cjson.decode([["\ud800x"]])', b"found invalid unicode escape code at character 2"),
        ("cjson.decode('[-]')", b"Expected value but found invalid number at character 2"),
        ("cjson.decode_invalid_numbers(false) cjson.decode('012')", b"found invalid number"),
        ("cjson.decode(false)", b"bad argument #1 to 'decode' (string expected, got boolean)"),
        ("cjson.encode({[100]=1})", b"Cannot serialise table: excessively sparse array"),
        ("cjson.encode(0/0)", b"must not be NaN or Inf"),
        ("cjson.encode_max_depth(1) cjson.encode({{}})", b"excessive nesting (2)"),
        (r"cmsgpack.unpack('\221\255\255\255\255')", b"Missing bytes in input."),
        (r"cmsgpack.unpack('\193')", b"Bad data format in input."),
        ("struct.unpack('>I', 'a')", b"data string too short"),
        ("struct.pack('i999', 1)", b"larger than limit"),
    ],
)
def test_bad_input(lua, call, message):
    assert message in lua(call)


def test_each_cjson_has_its_own_settings(lua):
    body = """
        local other = cjson.new()
        other.encode_number_precision(2) other.decode_max_depth(1)
        local texts = cjson.encode({1/3}) .. other.encode({1/3}) .. cjson.encode({1/3})
        return {texts, #cjson.decode('[[]]'), (pcall(other.decode, '[[]]')), #cjson.decode('[[]]')}
    """
    texts = b"[0.33333333333333][0.33][0.33333333333333]"
    assert lua(body) == b"*4\r\n$42\r\n%b\r\n:1\r\n$-1\r\n:1\r\n" % texts


def test_equal_tables_are_encoded_alike_by_every_lua_state(new_lua):
    body = """
        local keys, first, second = {'id', 'b', 'a', 'Z', '', 10, 2, -1.5}, {}, {}
        for i = 1, 100 do second['gone' .. i] = i end
        for i = 1, #keys do first[keys[i]], second[keys[#keys + 1 - i]] = 1, 1 end
        for i = 1, 100 do second['gone' .. i] = nil end
        assert(ENCODE(first) == ENCODE(second))
        return ENCODE({first, {y=1, x=2, z=3}})
    """
    ordered = {"x": 2, "y": 1, "z": 3}
    for _ in range(5):
        lua = new_lua()
        text = lua.text(f"(function() {body.replace('ENCODE', 'cjson.encode')} end)()")
        mixed = dict.fromkeys([-1.5, 2, 10, "", "Z", "a", "b", "id"], 1)
        assert text == json.dumps([mixed, ordered], separators=(",", ":")).encode()
        packed = lua.text(f"(function() {body.replace('ENCODE', 'cmsgpack.pack')} end)()")
        mixed = dict.fromkeys([2, 10, "", "Z", "a", "b", "id", -1.5], 1)
        assert packed == msgpack.packb([mixed, ordered], use_single_float=True)


def test_tables_as_keys_are_packed_in_a_fixed_order(lua):
    packed = lua.text("cmsgpack.pack({[{2}]=1, [{1}]=2, [{1}]=1, [true]=0})")
    assert packed == b"\x84\x91\1\1\x91\1\2\x91\2\1\xc3\0"


def test_floats_are_rounded_as_in_c(lua):
    rng = random.Random(2)
    for _ in range(300):
        number = math.ldexp(rng.getrandbits(rng.choice([25, 53])), rng.randrange(-180, 70))
        packed = lua.text("struct.pack('>fd', ARGV[1], -ARGV[1])", repr(number).encode())
        assert packed == struct.pack(">fd", number, -number)


def test_tables_that_only_start_as_arrays_are_encoded_once(lua):
    lua.kill_at_pulse = 1
    body = "local t = 1 for i = 1, 15 do t = {t, x=1} end "
    body += "return #cjson.encode(t) + #cmsgpack.pack(t)"
    assert lua(body, time_limit=0.0) == b":%d\r\n" % (15 * 12 + 1 + 15 * 5 + 1)


def test_bit_operations(lua):
    rng = random.Random(1)
    for _ in range(50):
        power = 2 ** rng.randrange(32)
        a, b = rng.getrandbits(32), rng.choice([rng.getrandbits(32), power, power * 2 - 1])
        n = b % 32
        expected = {
            "band": a & b,
            "bor": a | b,
            "bxor": a ^ b,
            "lshift": a << n,
            "rshift": a >> n,
            "arshift": (a - (a >> 31 << 32)) >> n,
            "rol": a << n | a >> 32 - n,
            "ror": a >> n | a << 32 - n,
        }
        for name, bits in expected.items():
            assert lua(f"return bit.{name}({a}, {b})") == b":%d\r\n" % (
                (bits + 2**31) % 2**32 - 2**31
            )
