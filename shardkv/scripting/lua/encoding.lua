-- What the encoders share: a buffer, telling arrays from maps, and the order of a map's keys.
local new_buffer, new_table = require("buffer").new, require("new_table")
local next, type, sort = next, type, table.sort

local encoding = {}

local MOST_BYTES_KEPT, USUAL_KEY_COUNT = 4096, 8

-- A buffer to reuse. It is nil while in use, so a buffer that an error left half full is dropped.
local spare

-- Returns what `write(buffer, value, 1)` puts in the buffer. It must run no code of a script's.
function encoding.encode(write, value)
  local out = spare or new_buffer()
  spare = nil
  write(out, value, 1)
  local text = out:get()
  if #text <= MOST_BYTES_KEPT then spare = out else out:free() end
  return text
end

-- How many keys a table has and the highest of them, or nil unless all are array indexes.
function encoding.extent(subject)
  local size, highest = 0, 0
  for key in next, subject do
    size = size + 1
    if key ~= size and (type(key) ~= "number" or key < 1 or key % 1 ~= 0) then return nil end
    if key > highest then highest = key end
  end
  return size, highest
end

-- A table's keys, their count, and whether they are sorted, which they are if all are strings.
-- The order of `next` will not do, since it differs from one Lua state to another.
function encoding.keys(subject)
  local keys, count, are_strings = new_table(USUAL_KEY_COUNT, 0), 0, true
  for key in next, subject do
    count = count + 1
    keys[count] = key
    if type(key) ~= "string" then are_strings = false end
  end
  if are_strings and count > 1 then sort(keys) end
  return keys, count, are_strings
end

return encoding
