"""float16 conversions for CPUs without F16C, where LLVM calls functions that the C library does not have."""

TARGETS = ("x86-64", "x86-64-v2")

# The exponent biases differ by 112. Rounding is to the nearest, ties to even.
CONVERSIONS = f"""
define weak float @__extendhfsf2(half %value) {{
  %short = bitcast half %value to i16
  %bits = sext i16 %short to i32
  %sign = and i32 %bits, {-(1 << 31)}
  %shifted = shl i32 %bits, 13
  %magnitude = and i32 %shifted, {0x7FFF << 13}
  %tiny = bitcast i32 %magnitude to float
  %scaled = fmul float %tiny, 0x{(1023 + 112) << 52:X}
  %finite = bitcast float %scaled to i32
  %special = or i32 %magnitude, {0xFF << 23}
  %is_finite = icmp ult i32 %magnitude, {0x7C00 << 13}
  %unsigned = select i1 %is_finite, i32 %finite, i32 %special
  %signed = or i32 %unsigned, %sign
  %result = bitcast i32 %signed to float
  ret float %result
}}

define weak half @__truncsfhf2(float %value) {{
  %bits = bitcast float %value to i32
  %top = lshr i32 %bits, 16
  %sign = and i32 %top, {0x8000}
  %magnitude = and i32 %bits, {0x7FFFFFFF}
  ; Beside 0.5, a float's last bit is worth the smallest float16, so the addition rounds a subnormal.
  %absolute = bitcast i32 %magnitude to float
  %sum = fadd float %absolute, 0.5
  %sum_bits = bitcast float %sum to i32
  %subnormal = sub i32 %sum_bits, {126 << 23}
  %kept = lshr i32 %magnitude, 13
  %is_odd = and i32 %kept, 1
  %rebiased = add i32 %magnitude, {0xFFF - (112 << 23)}
  %rounded = add i32 %rebiased, %is_odd
  %normal = lshr i32 %rounded, 13
  %is_small = icmp ult i32 %magnitude, {113 << 23}
  %finite = select i1 %is_small, i32 %subnormal, i32 %normal
  %is_nan = icmp ugt i32 %magnitude, {0xFF << 23}
  %special = select i1 %is_nan, i32 {0x7E00}, i32 {0x7C00}
  %is_in_range = icmp ult i32 %magnitude, {143 << 23}
  %unsigned = select i1 %is_in_range, i32 %finite, i32 %special
  %signed = or i32 %unsigned, %sign
  %short = trunc i32 %signed to i16
  %result = bitcast i16 %short to half
  ret half %result
}}
"""
