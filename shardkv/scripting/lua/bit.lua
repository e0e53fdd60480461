-- The bit library: operations on 32 bits, with signed results.
local errors, wide_and = require("errors"), require("host").wide_and
local floor, select, type = math.floor, select, type

local WORD, SIGN = 2 ^ 32, 2 ^ 31
-- Adding this leaves a double no room for a fraction, which rounds it to the nearest even.
local ROUNDER = 2 ^ 52 + 2 ^ 51

local function unsigned(value, index, name)
  if type(value) ~= "number" then value = errors.check_number(value, index, name) end
  value = (value + ROUNDER) % WORD
  return value == value and value or 0
end

local function signed(value)
  return value >= SIGN and value - WORD or value
end

local POWERS, IS_POWER = {}, {}
for places = 0, 32 do POWERS[places], IS_POWER[2 ^ places] = 2 ^ places, true end

-- Arithmetic picks out the low bits or a single one faster than Python can be asked.
local function common_bits(left, right)
  if IS_POWER[right + 1] then return left % (right + 1) end
  if IS_POWER[right] then return left % (right + right) >= right and right or 0 end
  return wide_and(left, right)
end

local bit = {}

local function define_fold(name, combine)
  bit[name] = function(...)
    local count, first, second = select("#", ...), ...
    local result = unsigned(first, 1, name)
    if count == 2 then return signed(combine(result, unsigned(second, 2, name))) end
    local values = { ... }
    for index = 2, count do result = combine(result, unsigned(values[index], index, name)) end
    return signed(result)
  end
end

define_fold("band", common_bits)
define_fold("bor", function(left, right) return left + right - common_bits(left, right) end)
define_fold("bxor", function(left, right) return left + right - 2 * common_bits(left, right) end)

local function define_shift(name, shift)
  bit[name] = function(value, places)
    return signed(shift(unsigned(value, 1, name), POWERS[unsigned(places, 2, name) % 32]))
  end
end

local function rotate_left(value, factor)
  return value * factor % WORD + floor(value * factor / WORD)
end

define_shift("lshift", function(value, factor) return value * factor % WORD end)
define_shift("rshift", function(value, factor) return floor(value / factor) end)
define_shift("arshift", function(value, factor) return floor(signed(value) / factor) end)
define_shift("rol", rotate_left)
define_shift("ror", function(value, factor) return rotate_left(value, WORD / factor) end)

function bit.tobit(value)
  return signed(unsigned(value, 1, "tobit"))
end

function bit.bnot(value)
  return signed(WORD - 1 - unsigned(value, 1, "bnot"))
end

function bit.bswap(value)
  local swapped = 0
  value = unsigned(value, 1, "bswap")
  for _ = 1, 4 do swapped, value = swapped * 256 + value % 256, floor(value / 256) end
  return signed(swapped)
end

function bit.tohex(value, digits)
  digits = digits and signed(unsigned(digits, 2, "tohex")) or 8
  local text = (digits < 0 and "%08X" or "%08x"):format(unsigned(value, 1, "tohex"))
  return text:sub(9 - math.min(math.abs(digits), 8))
end

return bit
