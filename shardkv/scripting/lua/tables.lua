-- Reads the values that tables.py has serialized.
local buffer, errors, host = require("buffer"), require("errors"), require("host")
local watchdog = require("watchdog")
local byte, pcall, decode = string.byte, pcall, buffer.decode
local SERIALIZED, WITH_HOLES = host.outcomes.SERIALIZED, host.outcomes.WITH_HOLES
local ARRAY, MAP = host.tags.ARRAY, host.tags.MAP

local HEADER_SIZE = 6
local tables = {}

-- Reads the next value from `input`, a buffer with the rest of `text`, and fills its tables one item
-- at a time as Redis does.
local function read_by_items(input, text)
  local at = #text - #input + 1
  local tag = byte(text, at)
  if tag ~= ARRAY and tag ~= MAP then return input:decode() end
  local a, b, c, d = byte(text, at + 2, at + 5)
  local filled, count = {}, a + 256 * (b + 256 * (c + 256 * d))
  input:skip(HEADER_SIZE)
  if tag == ARRAY then
    for index = 1, count - 1 do filled[index] = read_by_items(input, text) end
    return filled
  end
  for _ = 1, count do
    local key = read_by_items(input, text)
    if key == nil then errors.fail("table index is nil") end
    if key ~= key then errors.fail("table index is NaN") end
    filled[key] = read_by_items(input, text)
  end
  return filled
end

-- The value that a Python function has returned with this outcome. Raises the error of a failure.
-- LuaJIT refuses repeated keys and deep nesting. It also makes an array at its full size, and with a
-- nil among the items, `#` then finds another end than in an array that grew.
function tables.read(text, outcome)
  if outcome == SERIALIZED then
    local ok, value = pcall(decode, text)
    if ok then return value end
  elseif outcome ~= WITH_HOLES then
    watchdog.abort(text, outcome)
  end
  return read_by_items(buffer.new():set(text), text)
end

return tables
