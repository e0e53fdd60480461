-- The cjson library and its settings.
local errors, host, read = require("errors"), require("host"), require("tables").read
local encoder, decode, select, type = require("json_encode"), host.decode_json, select, type
local user_state = require("user_state")

-- It is a null pointer, as in Redis. All light userdata share a metatable.
local null = require("buffer").decode(string.char(host.tags.NULL))
require("debug").setmetatable(null, {
  __tostring = function() return "userdata: (nil)" end,
  __metatable = false,
})

-- The settings that Python's decoder was last given. Passing them with each call would be slower.
local told

local function integer(least, most)
  return function(value, index, name)
    value = errors.check_integer(value, index, name)
    if not (value >= least and value <= most) then
      errors.bad_argument(1, name, ("expected integer between %d and %d"):format(least, most))
    end
    return value
  end
end

local function switch(third_choice)
  return function(value, index, name)
    if type(value) == "boolean" or value == third_choice then return value end
    value = errors.check_string(value, index, name)
    if value ~= "on" and value ~= "off" then
      errors.bad_argument(index, name, "invalid option '" .. value .. "'")
    end
    return value == "on"
  end
end

local INT_MAX = 2 ^ 31 - 1
-- For each function, the settings that its arguments change: name, default and check.
local OPTIONS = {
  encode_sparse_array = {
    { "sparse_convert", false, switch() },
    { "sparse_ratio", 2, integer(0, INT_MAX) },
    { "sparse_safe", 10, integer(0, INT_MAX) },
  },
  encode_max_depth = { { "encode_depth", 1000, integer(1, INT_MAX) } },
  decode_max_depth = { { "decode_depth", 1000, integer(1, INT_MAX) } },
  encode_number_precision = { { "precision", 14, integer(1, 14) } },
  encode_keep_buffer = { { "keep_buffer", true, switch() } },
  encode_invalid_numbers = { { "encode_invalid", false, switch("null") } },
  decode_invalid_numbers = { { "decode_invalid", true, switch() } },
}

local function default_settings()
  local settings = { null = null }
  for _, options in pairs(OPTIONS) do
    for _, option in ipairs(options) do settings[option[1]] = option[2] end
  end
  return settings
end

-- Makes a cjson table whose settings are `state.json`.
local function library(state)
  local cjson = { null = null, _NAME = "cjson", _VERSION = "2.1.0" }

  function cjson.new()
    return library({ json = default_settings() })
  end

  for name, options in pairs(OPTIONS) do
    cjson[name] = function(...)
      if select("#", ...) > #options then
        errors.bad_argument(#options + 1, name, "found too many arguments")
      end
      local settings, given = state.json, { ... }
      told = nil
      for index, option in ipairs(options) do
        local setting, _, check = unpack(option)
        if given[index] ~= nil then settings[setting] = check(given[index], index, name) end
        given[index] = settings[setting]
      end
      return unpack(given, 1, #options)
    end
  end

  cjson.encode = encoder(state)

  function cjson.decode(...)
    if select("#", ...) ~= 1 then errors.bad_argument(1, "decode", "expected 1 argument") end
    local settings, text = state.json, ...
    if type(text) ~= "string" then text = errors.check_string(text, 1, "decode") end
    if told ~= settings then
      host.configure_json(settings.decode_depth, settings.decode_invalid)
      told = settings
    end
    return read(decode(text))
  end

  return cjson
end

user_state.define("json", default_settings)
return library(user_state.current)
