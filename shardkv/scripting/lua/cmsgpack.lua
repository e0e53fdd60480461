-- The cmsgpack library: MessagePack without its binary and extension types.
local binary, errors, pieces = require("binary"), require("errors"), require("pieces")
local select, frexp, huge = select, math.frexp, math.huge
local byte, char, sub, type, next = string.byte, string.char, string.sub, type, next
local pack_integer, unpack_integer = binary.pack_integer, binary.unpack_integer

-- Deeper tables are packed as nil, which is how a cycle ends.
local DEEPEST_PACKED = 16
local DEEPEST_UNPACKED = 4000

local BYTES = {}
for code = 0, 255 do BYTES[code] = char(code) end

-- A float has 24 significant bits, none of them below 2^-149 or above 2^127.
local function fits_a_float(value)
  if value == huge or value == -huge then return true end
  local fraction, exponent = frexp(value)
  return fraction * 2 ^ 24 % 1 == 0 and exponent <= 128 and value * 2 ^ 149 % 1 == 0
end

local function pack_number(value)
  if value % 1 ~= 0 or value >= 2 ^ 63 or value < -2 ^ 63 then
    if fits_a_float(value) then return "\202" .. binary.pack_float(value, 4) end
    return "\203" .. binary.pack_float(value, 8)
  end
  if value >= -32 and value < 128 then return BYTES[value % 256] end
  local marker, size, magnitude = 0xcc, 1, value
  if value < 0 then marker, magnitude = 0xd0, (-value - 1) * 2 end
  while size < 8 and magnitude >= 256 ^ size do marker, size = marker + 1, size * 2 end
  return BYTES[marker] .. pack_integer(value, size)
end

local function wide_header(marker, length)
  if length < 2 ^ 16 then return BYTES[marker] .. pack_integer(length, 2) end
  return BYTES[marker + 1] .. pack_integer(length, 4)
end

local function string_header(length)
  if length < 32 then return BYTES[0xa0 + length] end
  return length < 256 and char(0xd9, length) or wide_header(0xda, length)
end

-- The length of a table whose keys are exactly 1 to some number.
local function array_length(subject)
  local size, highest = 0, 0
  for key in next, subject do
    size = size + 1
    if type(key) ~= "number" or key < 1 or key % 1 ~= 0 then return nil end
    if key > highest then highest = key end
  end
  return highest == size and size
end

local function pack(value, parts, count, depth)
  local kind = type(value)
  count = count + 1
  if kind == "string" then
    parts[count], parts[count + 1] = string_header(#value), value
    return count + 1
  elseif kind == "number" then
    parts[count] = pack_number(value)
  elseif kind == "boolean" then
    parts[count] = value and "\195" or "\194"
  elseif kind == "table" and depth < DEEPEST_PACKED then
    local size = array_length(value)
    if size then
      parts[count] = size < 16 and BYTES[0x90 + size] or wide_header(0xdc, size)
      for index = 1, size do count = pack(value[index], parts, count, depth + 1) end
    else
      local header = count
      parts[header], size = false, 0
      for key, member in next, value do
        count = pack(member, parts, pack(key, parts, count, depth + 1), depth + 1)
        size = size + 1
      end
      parts[header] = size < 16 and BYTES[0x80 + size] or wide_header(0xde, size)
    end
  else
    parts[count] = "\192"
  end
  return count
end

local function missing_bytes()
  errors.fail("Missing bytes in input.")
end

-- The size of the number that follows each marker: the value itself, or a length.
local OPERAND_SIZES = {
  [0xca] = 4, [0xcb] = 8,
  [0xcc] = 1, [0xcd] = 2, [0xce] = 4, [0xcf] = 8,
  [0xd0] = 1, [0xd1] = 2, [0xd2] = 4, [0xd3] = 8,
  [0xd9] = 1, [0xda] = 2, [0xdb] = 4,
  [0xdc] = 2, [0xdd] = 4, [0xde] = 2, [0xdf] = 4,
}

local read

local function read_string(data, position, length)
  local after = position + length
  if after > #data + 1 then missing_bytes() end
  return sub(data, position, after - 1), after
end

local function read_table(data, position, size, is_map, depth)
  if depth > DEEPEST_UNPACKED then errors.fail("stack overflow (input is nested too deeply)") end
  local result = {}
  for index = 1, size do
    local key, value = index, nil
    if is_map then key, position = read(data, position, depth + 1) end
    value, position = read(data, position, depth + 1)
    result[key] = value
  end
  return result, position
end

-- Returns a value and the position after it.
function read(data, position, depth)
  local marker = byte(data, position) or missing_bytes()
  position = position + 1
  if marker < 0x80 then return marker, position end
  if marker < 0xa0 then return read_table(data, position, marker % 16, marker < 0x90, depth) end
  if marker < 0xc0 then return read_string(data, position, marker - 0xa0) end
  if marker >= 0xe0 then return marker - 256, position end
  if marker == 0xc0 then return nil, position end
  if marker == 0xc2 or marker == 0xc3 then return marker == 0xc3, position end
  local size = OPERAND_SIZES[marker] or errors.fail("Bad data format in input.")
  local after = position + size
  if after > #data + 1 then missing_bytes() end
  if marker <= 0xcb then return binary.unpack_float(data, position, size), after end
  -- Redis reads the widest unsigned form as signed too.
  local operand = unpack_integer(data, position, size, marker >= 0xcf and marker <= 0xd3)
  if marker <= 0xd3 then return operand, after end
  if marker <= 0xdb then return read_string(data, after, operand) end
  return read_table(data, after, operand, marker >= 0xde, depth)
end

local function unpack_values(name, data, limit, offset)
  data = errors.check_string(data, 1, name)
  if not (offset >= 0 and limit >= 0) then
    local complaint = "Invalid request to unpack with offset of %d and limit of %d."
    errors.fail(complaint:format(offset, #data))
  elseif offset > #data then
    errors.fail(("Start offset %d greater than input length %d."):format(offset, #data))
  end
  local everything = limit == 0 and offset == 0
  local values, count, position = {}, 0, offset + 1
  while position <= #data and (everything or count < limit) do
    count = count + 1
    values[count], position = read(data, position, 1)
  end
  if everything then return unpack(values, 1, count) end
  return position > #data and -1 or position - 1, unpack(values, 1, count)
end

local cmsgpack = {}

function cmsgpack.pack(...)
  local total = select("#", ...)
  if total == 0 then errors.bad_argument(0, "pack", "MessagePack pack needs input.") end
  local parts = pieces.list()
  local count = pack(..., parts, 0, 0)
  if total > 1 then
    local values = { ... }
    for index = 2, total do count = pack(values[index], parts, count, 0) end
  end
  return pieces.join(parts, count)
end

function cmsgpack.unpack(data)
  return unpack_values("unpack", data, 0, 0)
end

function cmsgpack.unpack_one(data, offset)
  return unpack_values("unpack_one", data, 1, errors.check_integer(offset or 0, 2, "unpack_one"))
end

function cmsgpack.unpack_limit(data, limit, offset)
  limit = errors.check_integer(limit, 2, "unpack_limit")
  offset = errors.check_integer(offset or 0, 3, "unpack_limit")
  return unpack_values("unpack_limit", data, limit, offset)
end

return cmsgpack
