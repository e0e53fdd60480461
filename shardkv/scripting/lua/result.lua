-- Flattens a script's result for results.py, which describes the format and writes the reply.
local errors, host, new_table = require("errors"), require("host"), require("new_table")
local type, next, rawget, unpack = type, next, rawget, unpack
local real_metatable, watchdog = require("debug").getmetatable, require("watchdog")
local marks, MOST_AT_ONCE = host.results, host.MOST_AT_ONCE
local LAST, MORE, ARRAY, MAP, SET = marks.LAST, marks.MORE, marks.ARRAY, marks.MAP, marks.SET
local ITEMS, STATUS, ERROR = marks.ITEMS, marks.STATUS, marks.ERROR

local DEEPEST = 1000
local USUAL_ROW = 32
-- Python copies each item, even if they are all the same Lua string, so their total is limited.
local MOST_BYTES = host.MEMORY_LIMIT / 2
-- The row being built, its length, the size of its strings, and how many items Python has taken.
local row, count, bytes, taken

-- Returns a plain copy, because none of a script's metamethods may run after it has returned.
local function without_metatable(subject)
  local copy = {}
  for key, member in next, subject do copy[key] = member end
  return copy
end

local function verbatim_text(verbatim)
  local kind, text = rawget(verbatim, "format"), rawget(verbatim, "string")
  if type(kind) ~= "string" or type(text) ~= "string" then return nil end
  return (kind .. "   "):sub(1, 3) .. ":" .. text
end

-- Returns the mark and content of a special table such as {ok=...}, or nothing for an array.
local function tag_of(subject)
  if subject.err and type(subject.err) == "string" then return ERROR, subject.err end
  if subject.ok and type(subject.ok) == "string" then return STATUS, subject.ok end
  if subject.double and type(subject.double) == "number" then
    return marks.DOUBLE, subject.double
  end
  if subject.big_number and type(subject.big_number) == "string" then
    return marks.BIG_NUMBER, subject.big_number
  end
  local verbatim = subject.verbatim_string
  verbatim = verbatim and type(verbatim) == "table" and verbatim_text(verbatim)
  if verbatim then return marks.VERBATIM, verbatim end
  if subject.map and type(subject.map) == "table" then return MAP, subject.map end
  if subject.set and type(subject.set) == "table" then return SET, subject.set end
end

local function add_mark(mark, operand)
  row[count + 1], row[count + 2], row[count + 3] = nil, mark, operand
  count = count + 3
end

local add_table

local function add(value, depth)
  local kind = type(value)
  if kind == "string" then
    bytes = bytes + #value
  elseif kind == "table" then
    return add_table(value, depth + 1)
  elseif kind ~= "number" and kind ~= "boolean" then
    return add_mark(marks.NULL, 0)
  end
  count = count + 1
  row[count] = value
end

function add_table(subject, depth)
  if depth > DEEPEST then return add_mark(ERROR, "ERR reached lua stack limit") end
  if real_metatable(subject) then subject = without_metatable(subject) end
  local mark, content = tag_of(subject)
  if mark and mark ~= MAP and mark ~= SET then
    if mark ~= marks.DOUBLE then bytes = bytes + #content end
    return add_mark(mark, content)
  end
  add_mark(mark or ARRAY, 0)
  local header, size = count, 0
  if mark then
    for key, value in next, content do
      add(key, depth)
      if mark == MAP then add(value, depth) end
      size = size + 1
    end
  else
    while subject[size + 1] ~= nil do
      size = size + 1
      add(subject[size], depth)
    end
  end
  row[header] = size
end

-- The length of an array that holds only strings and numbers, and so is a row already.
local function plain_length(array)
  local size, length, item = 0, 0, array[1]
  while item ~= nil do
    local kind = type(item)
    if kind == "string" then
      size = size + #item
    elseif kind ~= "number" then
      return nil
    end
    length = length + 1
    item = array[length + 1]
  end
  if size > MOST_BYTES then errors.no_memory() end
  return length
end

local result = {}

function result.next_piece()
  local items, first = row, taken + 1
  if count - taken <= MOST_AT_ONCE then
    row = nil
    return LAST, unpack(items, first, count)
  end
  taken = taken + MOST_AT_ONCE
  -- Do not split a nil, its mark and its operand between two pieces.
  if items[taken] == nil then taken = taken - 1 end
  if items[taken - 1] == nil then taken = taken - 2 end
  return MORE, unpack(items, first, taken)
end

-- Returns a failed script's message, `counted` and place. If memory or the handler's stack ran out,
-- Lua did not run the error handler, and `report` is only a string.
function result.failure(report)
  if watchdog.unwound() then report = "not enough memory" end
  if type(report) ~= "table" then return "ERR " .. report, false, false end
  return report.message, report.counted, report.place
end

-- Converts the results of xpcall to what Python expects.
function result.hand_over(ok, value)
  if not ok then return marks.FAILED, result.failure(value) end
  local kind = type(value)
  if kind ~= "table" then
    if kind == "string" or kind == "number" or kind == "boolean" then return value end
    return nil
  end
  if real_metatable(value) then value = without_metatable(value) end
  local mark, content = tag_of(value)
  if mark == STATUS then return LAST, nil, STATUS, content end
  if mark == ERROR then return marks.REFUSED, content, value.ignore_error_stats_update == true end
  local length = not mark and plain_length(value)
  if length then
    if length == 0 then return LAST, nil, ARRAY, 0 end -- A form cannot come alone.
    if length <= MOST_AT_ONCE then return ITEMS, unpack(value, 1, length) end
    row, count, taken = value, length, 0
    return MORE, nil, ARRAY, length
  end
  row, count, bytes, taken = new_table(USUAL_ROW, 0), 0, 0, 0
  add_table(value, 1)
  if bytes > MOST_BYTES then errors.no_memory() end
  return result.next_piece()
end

-- Lets go of a result that did not get to Python.
function result.abandon()
  row = nil
end

return result
