-- Numbers as big-endian bytes, for struct and cmsgpack.
local char, abs, frexp, ldexp = string.char, math.abs, math.frexp, math.ldexp

local binary = {}

-- Two's complement. Dividing by 256 is exact for every whole double.
local function pack_integer(value, size)
  local d = value % 256
  if size < 2 then return size == 1 and char(d) or "" end
  value = (value - d) / 256
  local c = value % 256
  if size == 2 then return char(c, d) end
  value = (value - c) / 256
  local b = value % 256
  if size == 3 then return char(b, c, d) end
  value = (value - b) / 256
  local a = value % 256
  if size == 4 then return char(a, b, c, d) end
  return pack_integer((value - a) / 256, size - 4) .. char(a, b, c, d)
end
binary.pack_integer = pack_integer

-- A double this large has no fraction bits, so adding it rounds to an integer, with ties to even.
local ROUNDER = 2 ^ 52
local FLOAT_INFINITY, DOUBLE_INFINITY = 0x7f800000, 0x7ff00000

-- Returns the biased exponent minus one, and the significand. The significand's leading bit
-- overlaps the exponent's field, and so adds the one back.
local function split(magnitude, bias, fraction_bits)
  local _, exponent = frexp(magnitude)
  exponent = exponent + bias - 2
  if exponent < 0 or magnitude == 0 then exponent = 0 end
  return exponent, ldexp(magnitude, fraction_bits + bias - 1 - exponent)
end

-- IEEE 754, in four bytes or eight.
function binary.pack_float(value, size)
  if value ~= value then return size == 4 and "\255\192\0\0" or "\255\248\0\0\0\0\0\0" end
  local sign = (value < 0 or 1 / value < 0) and 2 ^ 31 or 0
  if size == 4 then
    local exponent, significand = split(abs(value), 127, 23)
    local word = exponent * 2 ^ 23 + (significand + ROUNDER - ROUNDER)
    return pack_integer(sign + (word < FLOAT_INFINITY and word or FLOAT_INFINITY), 4)
  end
  if value - value ~= 0 then return pack_integer((sign + DOUBLE_INFINITY) * 2 ^ 32, 8) end
  local exponent, significand = split(abs(value), 1023, 52)
  local low = significand % 2 ^ 32
  local high = sign + exponent * 2 ^ 20 + (significand - low) / 2 ^ 32
  return pack_integer(high, 4) .. pack_integer(low, 4)
end

return binary
