package collectives

import "fmt"

// Type is one element as a rank has it in memory: built-in elements, perhaps with gaps.
type Type struct {
	Base          Datatype
	Bytes, Extent uint64 // of its packed form, and of the memory that it spans
	Layout        Layout
}

// Type returns a built-in datatype as a Type. t must pass Check.
func (t Datatype) Type() Type { return Type{Base: t, Bytes: t.Size(), Extent: t.Size()} }

// errTooDeep leaves one stride for the count of a call.
var errTooDeep = fmt.Errorf("it needs more than %d strides", MaxDims-1)

// Vector returns `count` blocks of `length` elements, which start stride*unit bytes apart.
func (t Type) Vector(count, length, stride, unit uint64) (Type, error) {
	if unit != 0 && stride > maxBytes/unit {
		return Type{}, errHuge
	}
	vector, err := t.Array(length)
	if err == nil {
		vector, err = vector.repeat(count, stride*unit)
	}
	if err == nil && vector.Layout.Depth() == MaxDims {
		err = errTooDeep
	}
	return vector, err
}

// Array returns `count` elements, one after another.
func (t Type) Array(count uint64) (Type, error) { return t.repeat(count, t.Extent) }

func (t Type) repeat(count, stride uint64) (_ Type, err error) {
	l, depth := &t.Layout, t.Layout.Depth()
	switch {
	case count == 0 || t.Bytes == 0:
		return Type{Base: t.Base}, nil
	case count == 1:
		return t, nil
	case count > maxBytes/t.Bytes:
		return Type{}, errHuge
	case depth == 0 && stride == t.Bytes:
		return Type{Base: t.Base, Bytes: count * t.Bytes, Extent: count * t.Bytes}, nil
	case depth == 0:
		l.Run, l.Dims[0] = t.Bytes, Dim{count, stride}
	case stride == l.Dims[depth-1].Count*l.Dims[depth-1].Stride:
		l.Dims[depth-1].Count *= count
	case depth == MaxDims:
		return Type{}, errTooDeep
	default:
		l.Dims[depth] = Dim{count, stride}
	}
	t.Bytes, t.Extent, err = l.Measure()
	return t, err
}
