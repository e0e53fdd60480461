-- Lua values to JSON, as cjson writes it, but with an object's members sorted by name.
local errors, encoding = require("errors"), require("encoding")
local quote_json = require("host").quote_json
local type, rawget, select, find = type, rawget, select, string.find
local encode, extent, keys_of = encoding.encode, encoding.extent, encoding.keys
local put = require("buffer").new().put

-- Bytes that need no escape, the likeliest first. Python is faster on all but short strings.
local PLAIN, LONGEST_MATCHED = "^[]-~0-[#-. !\128-\255]*$", 40
-- LuaJIT writes a number with this precision by itself.
local FULL_PRECISION = 14

local settings

local function cannot(value, reason)
  errors.fail("Cannot serialise " .. type(value) .. ": " .. reason)
end

local function write_string(out, before, text, after)
  if #text <= LONGEST_MATCHED and find(text, PLAIN) then
    return put(out, before, '"', text, '"', after)
  end
  return put(out, before, quote_json(text) or errors.no_memory(), after)
end

-- Returns something for `put`.
local function printable(number)
  if number - number ~= 0 then
    if not settings.encode_invalid then cannot(number, "must not be NaN or Inf") end
    if settings.encode_invalid == "null" then return "null" end
  end
  if settings.precision == FULL_PRECISION then return number end
  return string.format("%." .. settings.precision .. "g", number)
end

local function numbers_first(left, right)
  if type(left) == type(right) then return left < right end
  return type(left) == "number"
end

local function sort_mixed(keys)
  for _, key in ipairs(keys) do
    if type(key) ~= "number" and type(key) ~= "string" then
      cannot(key, "table key must be a number or string")
    end
  end
  table.sort(keys, numbers_first)
end

-- The length of the array that a table stands for, or nil if it is an object.
local function array_length(subject)
  local size, highest = extent(subject)
  if not size or size == 0 then return nil end
  local ratio = settings.sparse_ratio
  if ratio > 0 and highest > size * ratio and highest > settings.sparse_safe then
    if not settings.sparse_convert then cannot(subject, "excessively sparse array") end
    return nil
  end
  return highest
end

local write

local function write_table(out, subject, depth, before)
  if depth > settings.encode_depth then
    errors.fail("Cannot serialise, excessive nesting (" .. depth .. ")")
  end
  local length = array_length(subject)
  if length then
    put(out, before)
    for index = 1, length do
      write(out, rawget(subject, index), depth + 1, index == 1 and "[" or ",")
    end
    return put(out, "]")
  end
  local keys, count, are_strings = keys_of(subject)
  if not are_strings then sort_mixed(keys) end
  put(out, before, "{")
  for index = 1, count do
    local key, separator = keys[index], index == 1 and "" or ","
    if are_strings or type(key) == "string" then
      write_string(out, separator, key, ":")
    else
      put(out, separator, '"', printable(key), '":')
    end
    write(out, subject[key], depth + 1, "")
  end
  return put(out, "}")
end

-- `before` is punctuation, which is cheaper to write along with the value.
function write(out, value, depth, before)
  local kind = type(value)
  if kind == "string" then return write_string(out, before, value, "") end
  if kind == "number" then return put(out, before, printable(value)) end
  if kind == "table" then return write_table(out, value, depth, before) end
  if kind == "boolean" then return put(out, before, value and "true" or "false") end
  if value == nil or value == settings.null then return put(out, before, "null") end
  cannot(value, "type not supported")
end

local function write_document(out, value, depth)
  return write(out, value, depth, "")
end

-- Makes `encode` for a cjson table with these settings.
return function(own_settings)
  return function(...)
    if select("#", ...) ~= 1 then errors.bad_argument(1, "encode", "expected 1 argument") end
    settings = own_settings
    return encode(write_document, (...))
  end
end
