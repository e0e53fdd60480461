-- redis.register_function, and the few globals that a library's top level can see.
local errors, readonly, host = require("errors"), require("readonly"), require("host")
local globals = require("globals")
local refuse, as_string = errors.refuse, errors.as_string

local registered, taken

local function read_flags(names)
  if type(names) ~= "table" then
    refuse("flags argument to redis.register_function must be a table representing function flags")
  end
  local flags, seen = 0, {}
  for _, name in ipairs(names) do
    local flag = host.FLAGS[(as_string(name) or ""):lower()] or refuse("unknown flag given")
    if not seen[flag] then flags, seen[flag] = flags + flag, true end
  end
  return flags
end

local function must_be(kind, value, which)
  if kind == "string" then value = as_string(value) end
  if type(value) ~= kind then refuse(which .. " redis.register_function must be a " .. kind) end
  return value
end

local function read_named(arguments)
  if type(arguments) ~= "table" then
    refuse("calling redis.register_function with a single argument is only applicable to "
      .. "Lua table (representing named arguments).")
  end
  local entry = { flags = 0 }
  for key, value in pairs(arguments) do
    key = as_string(key)
      or refuse("named argument key given to redis.register_function is not a string")
    key = key:lower()
    if key == "function_name" or key == "description" then
      entry[key] = must_be("string", value, key .. " argument given to")
    elseif key == "callback" then
      entry.callback = must_be("function", value, "callback argument given to")
    elseif key == "flags" then
      entry.flags = read_flags(value)
    else
      refuse("unknown argument given to redis.register_function")
    end
  end
  if not entry.function_name then
    refuse("redis.register_function must get a function name argument")
  end
  if not entry.callback then refuse("redis.register_function must get a callback argument") end
  return entry
end

local function read_positional(name, callback)
  return {
    function_name = must_be("string", name, "first argument to"),
    callback = must_be("function", callback, "second argument to"),
    flags = 0,
  }
end

local redis = require("redis").loading

function redis.register_function(...)
  if not registered then
    refuse("redis.register_function can only be called on FUNCTION LOAD command")
  end
  local read = ({ read_named, read_positional })[select("#", ...)]
    or refuse("wrong number of arguments to redis.register_function")
  local entry = read(...)
  if not entry.function_name:find("^[A-Za-z0-9_]+$") then refuse(host.BAD_NAME) end
  local folded = entry.function_name:lower()
  if taken[folded] then refuse("Function already exists in the library") end
  registered[#registered + 1], taken[folded] = entry, true
end

local while_loading =
  readonly.strict_view({ redis = readonly.strict_view(redis) }, globals.unlisted)
local while_running = readonly.view(globals.names)
local library = {}

-- Restores the normal globals after a load, whether or not it succeeded.
function library.close()
  registered, taken = nil, nil
  readonly.redirect(globals.environment, while_running)
end

-- Runs a library's top level, and returns the functions that it registered.
function library.open(chunk)
  registered, taken = {}, {}
  readonly.redirect(globals.environment, while_loading)
  chunk()
  return registered
end

return library
