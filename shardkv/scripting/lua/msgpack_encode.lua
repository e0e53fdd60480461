-- Lua values to MessagePack, as cmsgpack writes it, but with a map's keys sorted.
local binary, errors, encoding = require("binary"), require("errors"), require("encoding")
local type, select, char = type, select, string.char
local frexp, huge, pack_integer = math.frexp, math.huge, binary.pack_integer
local encode, extent, keys_of = encoding.encode, encoding.extent, encoding.keys
local put = require("buffer").new().put

-- Deeper tables are packed as nil, which is how a cycle ends.
local DEEPEST, NIL = 16, "\192"

local BYTES = {}
for code = 0, 255 do BYTES[code] = char(code) end

-- A number of 16 bits after `marker`, or one of 32 bits after the next marker.
local function write_wide(out, marker, number)
  if number >= 2 ^ 16 then return put(out, BYTES[marker + 1], pack_integer(number, 4)) end
  local low = number % 256
  return put(out, BYTES[marker], BYTES[(number - low) / 256], BYTES[low])
end

-- A float has 24 significant bits, none of them below 2^-149 or above 2^127.
local function fits_a_float(value)
  local fraction, exponent = frexp(value)
  if fraction * 2 ^ 24 % 1 ~= 0 then return value == huge or value == -huge end
  return exponent <= 128 and value * 2 ^ 149 % 1 == 0
end

local function write_number(out, value)
  if value % 1 ~= 0 or value >= 2 ^ 63 or value < -2 ^ 63 then
    if fits_a_float(value) then return put(out, "\202", binary.pack_float(value, 4)) end
    return put(out, "\203", binary.pack_float(value, 8))
  end
  if value >= -32 and value < 128 then return put(out, BYTES[value % 256]) end
  if value >= 2 ^ 32 then return put(out, "\207", pack_integer(value, 8)) end
  if value >= 256 then return write_wide(out, 0xcd, value) end
  if value > 0 then return put(out, "\204", BYTES[value]) end
  local marker, size = 0xd0, 1
  while value < -256 ^ size / 2 do marker, size = marker + 1, size * 2 end
  return put(out, BYTES[marker], pack_integer(value, size))
end

local function write_string(out, text)
  local length = #text
  if length < 32 then return put(out, BYTES[0xa0 + length], text) end
  if length < 256 then return put(out, "\217", BYTES[length], text) end
  return put(write_wide(out, 0xda, length), text)
end

local write

-- Keys of several types have no order of their own, so the packed pairs are sorted instead.
local function write_mixed_pairs(out, subject, keys, depth)
  local function write_pair(pair, key)
    write(pair, key, depth)
    write(pair, subject[key], depth)
  end
  for index, key in ipairs(keys) do keys[index] = encode(write_pair, key) end
  table.sort(keys)
  for _, pair in ipairs(keys) do put(out, pair) end
end

local function write_table(out, subject, depth)
  local size, highest = extent(subject)
  if size and size == highest then
    if size < 16 then put(out, BYTES[0x90 + size]) else write_wide(out, 0xdc, size) end
    for index = 1, size do write(out, subject[index], depth + 1) end
    return
  end
  local keys, count, are_strings = keys_of(subject)
  if count < 16 then put(out, BYTES[0x80 + count]) else write_wide(out, 0xde, count) end
  if not are_strings then return write_mixed_pairs(out, subject, keys, depth + 1) end
  for index = 1, count do
    local key = keys[index]
    write_string(out, key)
    write(out, subject[key], depth + 1)
  end
end

function write(out, value, depth)
  local kind = type(value)
  if kind == "string" then return write_string(out, value) end
  if kind == "number" then return write_number(out, value) end
  if kind == "table" and depth <= DEEPEST then return write_table(out, value, depth) end
  if kind == "boolean" then return put(out, value and "\195" or "\194") end
  return put(out, NIL)
end

return function(...)
  local total = select("#", ...)
  if total == 1 then return encode(write, (...)) end
  if total == 0 then errors.bad_argument(0, "pack", "MessagePack pack needs input.") end
  local each = { ... }
  for index = 1, total do each[index] = encode(write, each[index]) end
  return table.concat(each)
end
