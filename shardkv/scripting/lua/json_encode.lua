-- Lua values to JSON, as cjson writes it, but with an object's members sorted by name.
local errors, encoding = require("errors"), require("encoding")
local quote_json = require("host").quote_json
local type, rawget, select, find, concat = type, rawget, select, string.find, table.concat
local encode, extent, keys_of = encoding.encode, encoding.extent, encoding.keys
local put = require("buffer").new().put

-- Bytes that need no escape, the likeliest first. Python is faster on all but short strings.
local PLAIN, LONGEST_MATCHED = "^[]-~0-[#-. !\128-\255]*$", 40
-- LuaJIT writes a number with this precision by itself.
local FULL_PRECISION = 14

local settings, has_full_precision

local function cannot(value, reason)
  errors.fail("Cannot serialise " .. type(value) .. ": " .. reason)
end

local function number_text(number)
  if number - number ~= 0 then
    if not settings.encode_invalid then cannot(number, "must not be NaN or Inf") end
    if settings.encode_invalid == "null" then return "null" end
  end
  return string.format("%." .. settings.precision .. "g", number)
end

-- Returns a scalar's text, and the quote (or "") to put around it. Returns nothing for a table.
local function scalar(value)
  local kind = type(value)
  if kind == "string" then
    if #value <= LONGEST_MATCHED and find(value, PLAIN) then return value, '"' end
    return quote_json(value) or errors.no_memory(), ""
  end
  if kind == "number" then
    return has_full_precision and value - value == 0 and value or number_text(value), ""
  end
  if kind == "table" then return end
  if kind == "boolean" then return value and "true" or "false", "" end
  if value == nil or value == settings.null then return "null", "" end
  cannot(value, "type not supported")
end

local function numbers_first(left, right)
  if type(left) == type(right) then return left < right end
  return type(left) == "number"
end

-- An object's keys in order, and their names as they go between quotes.
local function members(subject)
  local keys, count, are_strings = keys_of(subject)
  if are_strings and find(concat(keys), PLAIN) then return keys, keys end
  for _, key in ipairs(keys) do
    if type(key) ~= "number" and type(key) ~= "string" then
      cannot(key, "table key must be a number or string")
    end
  end
  if not are_strings then table.sort(keys, numbers_first) end
  local names = {}
  for index = 1, count do
    local name, quote = scalar(keys[index])
    names[index] = type(keys[index]) == "string" and quote == "" and name:sub(2, -2) or name
  end
  return keys, names
end

local function is_too_sparse(subject, size, highest)
  local ratio = settings.sparse_ratio
  if ratio == 0 or highest <= size * ratio or highest <= settings.sparse_safe then return false end
  return settings.sparse_convert or cannot(subject, "excessively sparse array")
end

local function write_table(out, subject, depth)
  if depth > settings.encode_depth then
    errors.fail("Cannot serialise, excessive nesting (" .. depth .. ")")
  end
  local size, highest = extent(subject)
  if size == 0 then return put(out, "{}") end
  if size and (size == highest or not is_too_sparse(subject, size, highest)) then
    local before = "["
    for index = 1, highest do
      local item = rawget(subject, index)
      local text, quote = scalar(item)
      if text then
        put(out, before, quote, text, quote)
      else
        write_table(put(out, before), item, depth + 1)
      end
      before = ","
    end
    return put(out, "]")
  end
  local keys, names = members(subject)
  local before = '{"'
  for index = 1, #keys do
    local member = subject[keys[index]]
    local text, quote = scalar(member)
    if text then
      put(out, before, names[index], '":', quote, text, quote)
    else
      write_table(put(out, before, names[index], '":'), member, depth + 1)
    end
    before = ',"'
  end
  return put(out, "}")
end

-- Makes `encode` for a cjson table whose settings are `state.json`.
return function(state)
  return function(...)
    if select("#", ...) ~= 1 then errors.bad_argument(1, "encode", "expected 1 argument") end
    settings = state.json
    has_full_precision = settings.precision == FULL_PRECISION
    local value = ...
    local text, quote = scalar(value)
    return text and quote .. text .. quote or encode(write_table, value)
  end
end
