-- Lua values to JSON, as cjson writes it.
local errors, pieces, quote_json = require("errors"), require("pieces"), require("host").quote_json
local type, next, rawget, select, concat = type, next, rawget, select, table.concat
local find, format = string.find, string.format
local spare, extent, MOST_LEFT_BEHIND = pieces.spare, pieces.extent, pieces.MOST_LEFT_BEHIND

-- Bytes that need no escape, the likeliest first. Python is faster on all but short strings.
local PLAIN, LONGEST_MATCHED = "^[]-~0-[#-. !\128-\255]*$", 40
local FULL_PRECISION = 14
-- A name comes with the punctuation around it.
local FIRST_NAMES, remember_first_name = pieces.memory()
local LATER_NAMES, remember_later_name = pieces.memory()
local TEXTS, remember_text = pieces.memory()
local NO_TEXTS = {}

local settings, texts

local function cannot(value, reason)
  errors.fail("Cannot serialise " .. type(value) .. ": " .. reason)
end

local function quoted(text)
  if #text <= LONGEST_MATCHED and find(text, PLAIN) then return '"' .. text .. '"' end
  return quote_json(text) or errors.no_memory()
end

local function unusual_number_text(value)
  if value - value ~= 0 then
    if not settings.encode_invalid then cannot(value, "must not be NaN or Inf") end
    if settings.encode_invalid == "null" then return "null" end
    if value ~= value then return "nan" end
  end
  return format("%." .. settings.precision .. "g", value)
end

-- Nil for a table.
local function scalar_text(value)
  local kind = type(value)
  if kind == "table" then return nil end
  if kind == "number" then
    if texts ~= TEXTS or value - value ~= 0 then return unusual_number_text(value) end
    -- Large whole numbers are mostly ids and times, which seldom recur. The two zeros are one key.
    if value >= 256 and value < 1e14 and value % 1 == 0 then return format("%d", value) end
    if value == 0 then return 1 / value > 0 and "0" or "-0" end
    return remember_text(value, format("%.14g", value))
  end
  if kind == "string" then return remember_text(value, quoted(value)) end
  if kind == "boolean" then return remember_text(value, value and "true" or "false") end
  if value == nil or value == settings.null then return "null" end
  cannot(value, "type not supported")
end

local function name_text(key, is_first)
  local before, kind = is_first and "{" or ",", type(key)
  if kind == "number" then return before .. '"' .. scalar_text(key) .. '":' end
  if kind ~= "string" then cannot(key, "table key must be a number or string") end
  local remember = is_first and remember_first_name or remember_later_name
  return remember(key, before .. quoted(key) .. ":")
end

-- These two put a table into `parts` after `last`, and return the new last place.
local write_table

local function write_by_extent(subject, parts, last, depth)
  local size, highest = extent(subject)
  if not size then return write_table(subject, parts, last, depth, true) end
  local ratio = settings.sparse_ratio
  if ratio > 0 and highest > size * ratio and highest > settings.sparse_safe then
    if not settings.sparse_convert then cannot(subject, "excessively sparse array") end
    return write_table(subject, parts, last, depth, true)
  end
  for index = 1, highest do
    local item = rawget(subject, index)
    parts[last + 1] = index == 1 and "[" or ","
    parts[last + 2] = texts[item] or scalar_text(item)
    last = parts[last + 2] and last + 2 or write_table(item, parts, last + 1, depth + 1)
  end
  parts[last + 1] = "]"
  return last + 1
end

function write_table(subject, parts, start, depth, is_object)
  if depth > settings.encode_depth then
    errors.fail("Cannot serialise, excessive nesting (" .. depth .. ")")
  end
  local last, texts = start, texts
  if #subject ~= 0 and not is_object then
    local index = 1
    for key, item in next, subject do
      local text = texts[item] or key == index and scalar_text(item)
      if key ~= index or not text then return write_by_extent(subject, parts, start, depth) end
      index = index + 1
      last = last + 2
      parts[last - 1] = ","
      parts[last] = text
    end
    parts[start + 1] = "["
    parts[last + 1] = "]"
    return last + 1
  end
  local names = FIRST_NAMES
  for key, member in next, subject do
    local name = names[key]
    if not name then
      local may_be_sparse = last == start and not is_object and type(key) == "number"
      if may_be_sparse then return write_by_extent(subject, parts, start, depth) end
      name = name_text(key, last == start)
    end
    names = LATER_NAMES
    parts[last + 1] = name
    local text = texts[member] or scalar_text(member)
    if text then
      last = last + 2
      parts[last] = text
    else
      last = write_table(member, parts, last + 1, depth + 1)
    end
  end
  parts[last + 1] = last == start and "{}" or "}"
  return last + 1
end

-- Makes `encode` for a cjson table with these settings.
return function(own_settings)
  return function(...)
    if select("#", ...) ~= 1 then errors.bad_argument(1, "encode", "expected 1 argument") end
    local value = ...
    settings = own_settings
    texts = own_settings.precision == FULL_PRECISION and TEXTS or NO_TEXTS
    if type(value) ~= "table" then return scalar_text(value) end
    local parts = spare.list
    local text = concat(parts, "", 1, write_table(value, parts, 0, 1))
    if #text > MOST_LEFT_BEHIND then spare.list = nil end
    return text
  end
end
