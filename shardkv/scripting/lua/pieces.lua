-- What the encoders share: a list for pieces, a memory of them, and telling arrays from maps.
local next, type = next, type

local MOST_REMEMBERED, LONGEST_REMEMBERED = 256, 32
-- Once it is full, a memory is left alone for a while, or values that never recur would churn it.
local MISSES_UNTIL_FORGOTTEN = 4096
-- A list that has held more bytes than this is not kept.
local pieces = { MOST_LEFT_BEHIND = 4096 }

-- Growing a new list each time, or emptying an old one, costs more than the rest. The collector
-- takes this one now and then, with whatever was left in it.
local spare = setmetatable({}, {
  __mode = "v",
  __index = function(spare)
    local list = {}
    spare.list = list
    return list
  end,
})
-- `spare.list` is a list to overwrite. No code of a script's may run while it is in use.
pieces.spare = spare

-- A table of a few short pieces by value, and a function that adds one and returns it.
-- Looking a value up costs less than asking for its type.
function pieces.memory()
  local known, count = {}, 0
  return known, function(value, piece)
    count = count + 1
    if count <= MOST_REMEMBERED then
      if #piece <= LONGEST_REMEMBERED then known[value] = piece end
    elseif count == MISSES_UNTIL_FORGOTTEN then
      for old in next, known do known[old] = nil end
      count = 0
    end
    return piece
  end
end

-- How many keys a table has and the highest of them, or nil unless all are array indexes.
-- An encoder takes a table for a flat array until a key is out of turn or an item is a table.
-- Then it asks here and starts again, so an inner table is never encoded twice.
function pieces.extent(subject)
  local size, highest = 0, 0
  for key in next, subject do
    size = size + 1
    if key ~= size and (type(key) ~= "number" or key < 1 or key % 1 ~= 0) then return nil end
    if key > highest then highest = key end
  end
  return size, highest
end

return pieces
