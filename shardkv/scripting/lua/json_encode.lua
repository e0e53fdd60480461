-- Lua values to JSON, as cjson writes it.
local errors, pieces = require("errors"), require("pieces")
local type, next, rawget, find, gsub, format =
  type, next, rawget, string.find, string.gsub, string.format

local ESCAPES = {
  ['"'] = '\\"', ["\\"] = "\\\\", ["/"] = "\\/", ["\127"] = "\\u007f",
  ["\b"] = "\\b", ["\f"] = "\\f", ["\n"] = "\\n", ["\r"] = "\\r", ["\t"] = "\\t",
}
for code = 0, 31 do
  ESCAPES[string.char(code)] = ESCAPES[string.char(code)] or format("\\u%04x", code)
end

local function cannot(value, reason)
  errors.fail("Cannot serialise " .. type(value) .. ": " .. reason)
end

local function escaped(text)
  -- One anchored run is much faster than a search that starts again at every byte.
  local _, plain_length = find(text, '^[^"\\/%z\1-\31\127]*')
  if plain_length == #text then return text end
  return (gsub(text, '["\\/%z\1-\31\127]', ESCAPES))
end

local NAMES = pieces.remembered(function(key) return '"' .. escaped(key) .. '":' end)

local function number_text(value, settings)
  if value - value ~= 0 then
    if not settings.encode_invalid then cannot(value, "must not be NaN or Inf") end
    if settings.encode_invalid == "null" then return "null" end
    if value ~= value then return "nan" end
  end
  if settings.precision ~= 14 then return format("%." .. settings.precision .. "g", value) end
  local small_integer = value % 1 == 0 and value ~= 0 and value < 1e14 and value > -1e14
  return format(small_integer and "%d" or "%.14g", value)
end

-- The length of a table as an array, or nil if it is to be an object.
local function array_length(subject, settings)
  local highest, size = 0, 0
  for key in next, subject do
    if type(key) ~= "number" or key < 1 or key % 1 ~= 0 then return nil end
    if key > highest then highest = key end
    size = size + 1
  end
  local ratio = settings.sparse_ratio
  if ratio > 0 and highest > size * ratio and highest > settings.sparse_safe then
    if not settings.sparse_convert then cannot(subject, "excessively sparse array") end
    return nil
  end
  return size > 0 and highest or nil
end

-- Appends a value to `parts`, which holds `count` so far, and returns the new count.
local function write(value, parts, count, depth, settings)
  local kind = type(value)
  count = count + 1
  if kind == "string" then
    parts[count], parts[count + 1], parts[count + 2] = '"', escaped(value), '"'
    return count + 2
  elseif kind == "number" then
    parts[count] = number_text(value, settings)
  elseif kind == "table" then
    if depth > settings.encode_depth then
      errors.fail("Cannot serialise, excessive nesting (" .. depth .. ")")
    end
    local length, start = array_length(value, settings), count
    parts[count] = length and "[" or "{"
    if length then
      for index = 1, length do
        count = write(rawget(value, index), parts, count, depth + 1, settings) + 1
        parts[count] = ","
      end
    else
      for key, member in next, value do
        local key_kind = type(key)
        parts[count + 1] = key_kind == "string" and NAMES[key]
          or key_kind == "number" and '"' .. number_text(key, settings) .. '":'
          or cannot(key, "table key must be a number or string")
        count = write(member, parts, count + 1, depth + 1, settings) + 1
        parts[count] = ","
      end
    end
    -- The end takes the place of the last comma.
    parts[count] = count == start and "{}" or length and "]" or "}"
  elseif kind == "boolean" then
    parts[count] = value and "true" or "false"
  elseif value == nil or value == settings.null then
    parts[count] = "null"
  else
    cannot(value, "type not supported")
  end
  return count
end

return function(value, settings)
  local parts = pieces.list()
  return pieces.join(parts, write(value, parts, 0, 1, settings))
end
