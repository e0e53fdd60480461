-- The cmsgpack library: MessagePack without its binary and extension types.
local errors, host, read = require("errors"), require("host"), require("tables").read
local decode, type = host.decode_msgpack, type

local function all_values(text, outcome, count)
  if count then return unpack(read(text, outcome), 1, count) end
  return read(text, outcome)
end

local function unpack_some(name, data, limit, offset)
  data = errors.check_string(data, 1, name)
  if not (offset >= 0 and limit >= 0) then
    local complaint = "Invalid request to unpack with offset of %d and limit of %d."
    errors.fail(complaint:format(offset, #data))
  elseif offset > #data then
    errors.fail(("Start offset %d greater than input length %d."):format(offset, #data))
  end
  if limit == 0 and offset == 0 then return all_values(decode(data)) end
  local text, outcome, count, rest = host.decode_msgpack_from(data, offset, math.min(limit, #data))
  return rest, all_values(text, outcome, count)
end

local cmsgpack = { pack = require("msgpack_encode") }

function cmsgpack.unpack(data)
  if type(data) ~= "string" then data = errors.check_string(data, 1, "unpack") end
  return all_values(decode(data))
end

function cmsgpack.unpack_one(data, offset)
  return unpack_some("unpack_one", data, 1, errors.check_integer(offset or 0, 2, "unpack_one"))
end

function cmsgpack.unpack_limit(data, limit, offset)
  limit = errors.check_integer(limit, 2, "unpack_limit")
  offset = errors.check_integer(offset or 0, 3, "unpack_limit")
  return unpack_some("unpack_limit", data, limit, offset)
end

return cmsgpack
