-- The `redis` table.
local errors, host, watchdog = require("errors"), require("host"), require("watchdog")
local select, unpack, type, refuse = select, unpack, type, errors.refuse
local host_call, WORDS_AT_ONCE, OK = host.call, host.WORDS_AT_ONCE, host.OK
local STATUS, ERROR, BAD_WORD, NO_WORDS = host.STATUS, host.ERROR, host.BAD_WORD, host.NO_WORDS

local function error_table(message)
  local code, text = message:match("^([^ ]*) (.*)")
  if not code then code, text = "ERR", message end
  local first = text:find("[^\r\n]")
  return { err = code .. " " .. (first and text:match(".*[^\r\n]", first) or "") }
end

-- The time that lupa takes to pass arguments is quadratic, so long commands cross in pieces.
local function in_pieces(receiver, ...)
  local words, count, first = { ... }, select("#", ...), 1
  while count - first >= WORDS_AT_ONCE do
    host.stash(first, unpack(words, first, first + WORDS_AT_ONCE - 1))
    first = first + WORDS_AT_ONCE
  end
  host.stash(first, unpack(words, first, count))
  return receiver()
end

-- The error table for an outcome that a script may handle; the others are raised.
local function failure(value, outcome)
  if outcome == ERROR then
    local problem = error_table(value)
    problem.ignore_error_stats_update = true
    return problem
  elseif outcome == BAD_WORD then
    return { err = "ERR Lua redis lib command arguments must be strings or integers" }
  elseif outcome == NO_WORDS then
    return { err = "ERR Please specify at least one argument for this redis lib call" }
  end
  watchdog.abort(outcome)
end

local function caller(raises)
  return function(...)
    local value, outcome
    if select("#", ...) <= WORDS_AT_ONCE then
      value, outcome = host_call(...)
    else
      value, outcome = in_pieces(host.call_stashed, ...)
    end
    if not outcome then return value end
    if outcome == OK then return { ok = "OK" } end
    if outcome == STATUS then return { ok = value } end
    if raises then error(failure(value, outcome)) end
    return failure(value, outcome)
  end
end

local function checked(value, outcome)
  if outcome then error(failure(value, outcome)) end
  return value
end

-- What a library may use while it loads, too.
local always = {
  LOG_DEBUG = 0, LOG_VERBOSE = 1, LOG_NOTICE = 2, LOG_WARNING = 3,
  REDIS_VERSION = "7.4.0", REDIS_VERSION_NUM = 0x070400,
}

function always.log(...)
  local count, arguments = select("#", ...), { ... }
  if count < 2 then refuse("redis.log() requires two arguments or more.") end
  local level = tonumber(arguments[1]) or refuse("First argument must be a number (log level).")
  level = math.modf(level)
  if not (level >= always.LOG_DEBUG and level <= always.LOG_WARNING) then
    refuse("Invalid log level.")
  end
  local parts = {}
  for index = 2, count do parts[#parts + 1] = errors.as_string(arguments[index]) end
  host.log(level, table.concat(parts, " "))
end

local redis = {
  call = caller(true), pcall = caller(false),
  REPL_NONE = 0, REPL_AOF = 1, REPL_SLAVE = 2, REPL_REPLICA = 2, REPL_ALL = 3,
}
for name, member in pairs(always) do redis[name] = member end

function redis.acl_check_cmd(...)
  local permitted = checked(in_pieces(host.permits_stashed, ...))
  if permitted == nil then refuse("Invalid command passed to redis.acl_check_cmd()") end
  return permitted
end

function redis.sha1hex(...)
  if select("#", ...) ~= 1 then refuse("wrong number of arguments") end
  return checked(host.sha1hex(errors.as_string((...)) or ""))
end

local function reply_maker(make)
  return function(...)
    if select("#", ...) ~= 1 or type((...)) ~= "string" then
      return { err = "ERR wrong number or type of arguments" }
    end
    return make(...)
  end
end

redis.status_reply = reply_maker(function(text) return { ok = text } end)
redis.error_reply = reply_maker(function(text) return error_table(text:match("^%-?(.*)")) end)

local function only_number(name, ...)
  if select("#", ...) ~= 1 then refuse("redis." .. name .. "() requires one argument.") end
  return (math.modf(tonumber((...)) or 0))
end

function redis.setresp(...)
  local version = only_number("setresp", ...)
  if version ~= 2 and version ~= 3 then refuse("RESP version must be 2 or 3.") end
  host.set_protocol(version)
end

-- Every write is logged all the same: a later command might not replay without it.
function redis.set_repl(...)
  local targets = only_number("set_repl", ...)
  if not (targets >= redis.REPL_NONE and targets <= redis.REPL_ALL) then
    refuse("Invalid replication flags. Use REPL_AOF, REPL_REPLICA, REPL_ALL or REPL_NONE.")
  end
end

if not host.for_functions then
  function redis.replicate_commands() return true end
  -- Outside a debugging session these two do nothing in Redis either.
  function redis.breakpoint() return false end
  function redis.debug() end
end

return { running = redis, loading = always }
