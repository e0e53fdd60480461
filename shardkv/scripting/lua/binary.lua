-- Numbers to and from big-endian bytes, for struct and cmsgpack.
local byte, char, floor, frexp, ldexp, huge =
  string.byte, string.char, math.floor, math.frexp, math.ldexp, math.huge

local binary = {}

-- Two's complement. Dividing by 256 is exact for every whole double.
local function pack_integer(value, size)
  if size == 0 then return "" end
  local a = value % 256
  if size == 1 then return char(a) end
  value = (value - a) / 256
  local b = value % 256
  if size == 2 then return char(b, a) end
  value = (value - b) / 256
  local c = value % 256
  if size == 3 then return char(c, b, a) end
  value = (value - c) / 256
  local d = value % 256
  if size == 4 then return char(d, c, b, a) end
  return pack_integer((value - d) / 256, size - 4) .. char(d, c, b, a)
end
binary.pack_integer = pack_integer

local function unpack_integer(data, position, size, signed)
  if size == 0 then return 0 end
  local value = byte(data, position)
  if signed and value > 127 then value = value - 256 end
  -- The last four bytes are added in one step, so that eight bytes are rounded only once.
  local last, split = position + size - 1, size > 6 and 4 or 0
  for index = position + 1, last - split do value = value * 256 + byte(data, index) end
  if split == 0 then return value end
  return value * 2 ^ 32 + unpack_integer(data, last - 3, 4)
end
binary.unpack_integer = unpack_integer

local function round_to_even(value)
  local rest = value % 1
  local whole = value - rest
  return (rest > 0.5 or rest == 0.5 and whole % 2 == 1) and whole + 1 or whole
end

-- IEEE 754 by size in bytes: the bits of the fraction, and the exponent's bias.
local FRACTION_BITS, BIAS = { [4] = 23, [8] = 52 }, { [4] = 127, [8] = 1023 }

function binary.pack_float(value, size)
  local bits, bias = FRACTION_BITS[size], BIAS[size]
  local one, infinite = 2 ^ bits, 2 * bias + 1
  local negative = value < 0 or value == 0 and 1 / value < 0
  local exponent, fraction = 0, 0
  if value ~= value then
    exponent, fraction = infinite, one / 2
  elseif value == huge or value == -huge then
    exponent = infinite
  elseif value ~= 0 then
    value = negative and -value or value
    local _, power = frexp(value)
    exponent = power + bias > 1 and power + bias - 1 or 1
    fraction = round_to_even(ldexp(value, bits + bias - exponent))
    -- This carries a fraction that was rounded up, and borrows for a subnormal number.
    local kept = fraction % one
    exponent, fraction = exponent + (fraction - kept) / one - 1, kept
    if exponent >= infinite then exponent, fraction = infinite, 0 end
  end
  if negative then exponent = exponent + infinite + 1 end
  if size == 4 then return pack_integer(exponent * one + fraction, 4) end
  local low = fraction % 2 ^ 32
  return pack_integer(exponent * 2 ^ 20 + (fraction - low) / 2 ^ 32, 4) .. pack_integer(low, 4)
end

function binary.unpack_float(data, position, size)
  local bits, bias = FRACTION_BITS[size], BIAS[size]
  local one, rest = 2 ^ bits, 2 ^ (8 * size - 16)
  local head = unpack_integer(data, position, 2)
  local exponent = floor(head % 0x8000 / (one / rest))
  local fraction = head % (one / rest) * rest + unpack_integer(data, position + 2, size - 2)
  local value
  if exponent == 2 * bias + 1 then
    value = fraction == 0 and huge or math.abs(huge - huge)
  elseif exponent == 0 then
    value = ldexp(fraction, 1 - bias - bits)
  else
    value = ldexp(fraction + one, exponent - bias - bits)
  end
  return head >= 0x8000 and -value or value
end

return binary
