-- Gathering the pieces of a string. Growing a new list each time costs more than the rest.
local concat, setmetatable = table.concat, setmetatable

local LONGEST_KEPT_LIST = 1024
local MOST_REMEMBERED, LONGEST_REMEMBERED = 256, 64
local pieces = {}
local spare

-- An empty list. One that an error keeps from `join` is left to the collector.
function pieces.list()
  local list = spare or {}
  spare = nil
  return list
end

function pieces.join(list, count)
  local text = count == 1 and list[1] or concat(list, "", 1, count)
  if count <= LONGEST_KEPT_LIST then
    for index = 1, count do list[index] = nil end
    spare = list
  end
  return text
end

-- A table that gives `make(key)` for any key, and remembers a few short results.
function pieces.remembered(make)
  local count = 0
  return setmetatable({}, {
    __index = function(known, key)
      local piece = make(key)
      if #piece > LONGEST_REMEMBERED then return piece end
      if count == MOST_REMEMBERED then
        for old in next, known do known[old] = nil end
        count = 0
      end
      known[key], count = piece, count + 1
      return piece
    end,
  })
end

return pieces
