-- Numbers as big-endian bytes, for struct and cmsgpack.
local errors, host = require("errors"), require("host")
local char, host_pack_float = string.char, host.pack_float

local binary = {}

-- Two's complement. Dividing by 256 is exact for every whole double.
local function pack_integer(value, size)
  local d = value % 256
  if size < 2 then return size == 1 and char(d) or "" end
  value = (value - d) / 256
  local c = value % 256
  if size == 2 then return char(c, d) end
  value = (value - c) / 256
  local b = value % 256
  if size == 3 then return char(b, c, d) end
  value = (value - b) / 256
  local a = value % 256
  if size == 4 then return char(a, b, c, d) end
  return pack_integer((value - a) / 256, size - 4) .. char(a, b, c, d)
end
binary.pack_integer = pack_integer

function binary.pack_float(value, size)
  -- lupa would make an integer of it, which has no sign.
  if value == 0 and 1 / value < 0 then return "\128" .. ("\0"):rep(size - 1) end
  return host_pack_float(value, size) or errors.no_memory()
end

return binary
