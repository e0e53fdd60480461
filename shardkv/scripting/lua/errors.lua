-- Errors that point at the script's line, as they do when Redis raises them from C.
local getinfo = require("debug").getinfo
local type = type

local errors = { OWN_SOURCE = getinfo(1, "S").source }
local DEEPEST_SEARCH = 5000

local function is_script(frame)
  return frame.currentline > 0 and frame.source ~= errors.OWN_SOURCE
end

-- The innermost frame of the script's own code. A tail call may have left none.
function errors.script_frame()
  for level = 2, DEEPEST_SEARCH do
    local frame = getinfo(level, "Sl")
    if not frame or is_script(frame) then return frame end
  end
end

function errors.position(frame)
  return frame and frame.short_src .. ":" .. frame.currentline .. ": " or ""
end

-- An error handler. Lua's own functions blame their caller, which may be one of our wrappers.
function errors.relocate(problem)
  local unplaced = type(problem) == "string" and problem:match("^shardkv:%d+: (.*)")
  return unplaced and errors.position(errors.script_frame()) .. unplaced or problem
end

function errors.fail(message)
  error(errors.position(errors.script_frame()) .. message, 0)
end

-- The same error that Lua's allocator raises.
function errors.no_memory()
  error("not enough memory", 0)
end

-- Raises the kind of error that becomes a reply as it is.
function errors.refuse(message)
  error({ err = "ERR " .. message })
end

function errors.bad_argument(index, name, problem)
  errors.fail(("bad argument #%d to '%s' (%s)"):format(index, name, problem))
end

function errors.wrong_type(index, name, expected, value)
  errors.bad_argument(index, name, expected .. " expected, got " .. type(value))
end

-- A string, or a number as one; otherwise nil.
function errors.as_string(value)
  local kind = type(value)
  if kind == "string" then return value end
  if kind == "number" then return tostring(value) end
  return nil
end

function errors.check_string(value, index, name)
  return errors.as_string(value) or errors.wrong_type(index, name, "string", value)
end

function errors.check_number(value, index, name)
  return tonumber(value) or errors.wrong_type(index, name, "number", value)
end

function errors.check_integer(value, index, name)
  return (math.modf(errors.check_number(value, index, name)))
end

return errors
