-- The struct library: C values to and from strings, laid out as on a 64-bit little-endian machine.
local binary, errors = require("binary"), require("errors")
local band, unpack_float = require("bit").band, require("host").unpack_float
local byte, sub, match, reverse, rep =
  string.byte, string.sub, string.match, string.reverse, string.rep

local SIZES = { b = 1, B = 1, h = 2, H = 2, l = 8, L = 8, T = 8, f = 4, d = 8, x = 1, s = 0 }
local DEFAULT_COUNTS = { i = 4, I = 4, c = 1, ["!"] = 8 }
local SIGNED = { b = true, h = true, l = true, i = true }
local WIDEST_INTEGER = 32

-- Big-endian.
local function unpack_integer(data, position, size, signed)
  if size == 0 then return 0 end
  local value = byte(data, position)
  if signed and value > 127 then value = value - 256 end
  -- The last four bytes are added in one step, so that eight bytes are rounded only once.
  local last, split = position + size - 1, size > 6 and 4 or 0
  for index = position + 1, last - split do value = value * 256 + byte(data, index) end
  if split == 0 then return value end
  return value * 2 ^ 32 + unpack_integer(data, last - 3, 4)
end

-- Parsed formats, which last until the next collection.
local LAYOUTS = setmetatable({}, { __mode = "v" })

-- A format's fields, each with its option, size, alignment, and whether it is big-endian.
local function parse(format, name)
  local fields, position, big_endian, most_alignment = {}, 1, false, 1
  while position <= #format do
    local option = sub(format, position, position)
    local size = SIZES[option]
    position = position + 1
    if DEFAULT_COUNTS[option] then
      local digits = match(format, "^%d*", position)
      size, position = tonumber(digits) or DEFAULT_COUNTS[option], position + #digits
      if size >= 2 ^ 31 then errors.fail("integral size overflow") end
    end
    if option == "!" then
      if math.frexp(size) ~= 0.5 then
        errors.fail("alignment " .. size .. " is not a power of 2")
      end
      most_alignment = size
    elseif option == "c" or option == "s" then
      fields[#fields + 1] = { option, size, 1, big_endian }
    elseif size then
      if size > WIDEST_INTEGER then
        errors.fail("integral size " .. size .. " is larger than limit of " .. WIDEST_INTEGER)
      end
      local alignment = math.max(1, math.min(size, most_alignment))
      fields[#fields + 1] = { option, size, alignment, big_endian }
    elseif option == ">" or option == "<" then
      big_endian = option == ">"
    elseif option ~= " " then
      errors.bad_argument(1, name, "invalid format option '" .. option .. "'")
    end
  end
  return fields
end

local function layout(format, name)
  local fields = LAYOUTS[format]
  if fields then return fields end
  format = errors.check_string(format, 1, name)
  fields = parse(format, name)
  LAYOUTS[format] = fields
  return fields
end

-- The padding is computed with a mask, as in Redis's C library, so an odd size such as i3 gets the
-- same odd padding.
local function padding(length, alignment)
  if alignment == 1 then return 0 end
  return band(alignment - band(length, alignment - 1), alignment - 1)
end

local function pack_field(option, size, big_endian, value, index)
  if option == "c" or option == "s" then
    value = errors.check_string(value, index, "pack")
    if #value < size then errors.bad_argument(index + 1, "pack", "string too short") end
    if option == "s" then return value .. "\0" end
    return size == 0 and value or sub(value, 1, size)
  end
  local packed
  if option == "f" or option == "d" then
    packed = binary.pack_float(errors.check_number(value, index, "pack"), size)
  else
    value = errors.check_integer(value, index, "pack")
    packed = binary.pack_integer(value - value == 0 and value or -2 ^ 63, size)
  end
  return big_endian and packed or reverse(packed)
end

local struct = {}

function struct.pack(...)
  local fields, arguments, index, parts, length = layout(..., "pack"), { ... }, 1, {}, 0
  for number = 1, #fields do
    local option, size, alignment, big_endian = unpack(fields[number])
    local packed = "\0"
    if option ~= "x" then
      index = index + 1
      packed = pack_field(option, size, big_endian, arguments[index], index)
    end
    if alignment > 1 then packed = rep("\0", padding(length, alignment)) .. packed end
    parts[number], length = packed, length + #packed
  end
  return #parts == 1 and parts[1] or table.concat(parts)
end

function struct.unpack(format, data, start)
  local fields, values = layout(format, "unpack"), {}
  data = errors.check_string(data, 2, "unpack")
  local offset = start and errors.check_integer(start, 3, "unpack") - 1 or 0
  if offset < 0 then errors.bad_argument(3, "unpack", "offset must be 1 or greater") end
  for number = 1, #fields do
    local option, size, alignment, big_endian = unpack(fields[number])
    offset = offset + padding(offset, alignment)
    if option == "c" and size == 0 then
      local previous = tonumber(table.remove(values) or nil)
      size = math.floor(previous or errors.fail("format 'c0' needs a previous size"))
    end
    if not (size >= 0 and offset + size <= #data) then
      errors.bad_argument(2, "unpack", "data string too short")
    end
    local value = sub(data, offset + 1, offset + size)
    if option == "s" then
      value = match(data, "^(%Z*)%z", offset + 1) or errors.fail("unfinished string in data")
      size = #value + 1
    elseif option == "f" or option == "d" then
      value = unpack_float(big_endian and value or reverse(value))
    elseif option ~= "c" then
      value = unpack_integer(big_endian and value or reverse(value), 1, size, SIGNED[option])
    end
    if option ~= "x" then values[#values + 1] = value end
    offset = offset + size
  end
  values[#values + 1] = offset + 1
  return unpack(values)
end

function struct.size(format)
  local length = 0
  for _, field in ipairs(layout(format, "size")) do
    local option, size, alignment = unpack(field)
    if option == "s" then errors.bad_argument(1, "size", "option 's' has no fixed size") end
    if option == "c" and size == 0 then
      errors.bad_argument(1, "size", "option 'c0' has no fixed size")
    end
    length = length + padding(length, alignment) + size
  end
  return length
end

return struct
