; Reads the layouts and addresses of a call's tensors. `layout_reader.py` says what it returns, and binds the names.

%DLTensor = type { ptr, i64, i32, i32, ptr, ptr, i64 }  ; data, device, rank, element type, shape, strides, byte offset
%Range = type { i64, i64 }                              ; a tensor's first byte, and the one after its last

@_Py_NoneStruct = external global i8
@deltawave_tensor_type = external global i8
declare i32 @deltawave_view_tensor(ptr, ptr)
declare i64 @PyList_Size(ptr)
declare ptr @PyList_GetItem(ptr, i64)
declare i32 @PyList_Append(ptr, ptr)
declare ptr @PyObject_Type(ptr)
declare i32 @PyType_IsSubtype(ptr, ptr)
declare ptr @PyLong_FromUnsignedLongLong(i64)
declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare void @Py_DecRef(ptr)
declare void @PyErr_Clear()

; Write two words at `next`, and return the place after them.
define internal ptr @put(ptr %next, i64 %first, i64 %second) {
  store i64 %first, ptr %next
  %middle = getelementptr i64, ptr %next, i64 1
  store i64 %second, ptr %middle
  %after = getelementptr i64, ptr %next, i64 2
  ret ptr %after
}

; Write one tensor's layout at `next`, and its range. Return the place after it, or null if it is no strided tensor.
define internal ptr @describe(ptr %object, ptr %next, ptr %range) {
entry:
  %view = alloca %DLTensor
  %type = call ptr @PyObject_Type(ptr %object)
  %subtype = call i32 @PyType_IsSubtype(ptr %type, ptr @deltawave_tensor_type)
  call void @Py_DecRef(ptr %type)
  %is_tensor = icmp ne i32 %subtype, 0
  br i1 %is_tensor, label %tensor, label %refuse
tensor:
  %status = call i32 @deltawave_view_tensor(ptr %object, ptr %view)
  %viewed = icmp eq i32 %status, 0
  br i1 %viewed, label %header, label %refuse
header:
  %fields = load %DLTensor, ptr %view
  %data = extractvalue %DLTensor %fields, 0
  %device = extractvalue %DLTensor %fields, 1
  %rank = extractvalue %DLTensor %fields, 2
  %element = extractvalue %DLTensor %fields, 3
  %shape = extractvalue %DLTensor %fields, 4
  %strides = extractvalue %DLTensor %fields, 5
  %offset = extractvalue %DLTensor %fields, 6
  %base = ptrtoint ptr %data to i64
  %address = add i64 %base, %offset
  ; A view of freed memory has only its offset for an address, and no tensor lives in the first 4 MiB.
  %is_freed = icmp ult i64 %address, 4194304
  %low_bits = and i64 %address, 15
  %alignment = select i1 %is_freed, i64 -1, i64 %low_bits
  %axes = zext i32 %rank to i64
  %kind = zext i32 %element to i64
  %half_header = call ptr @put(ptr %next, i64 %kind, i64 %device)
  %first_axis = call ptr @put(ptr %half_header, i64 %axes, i64 %alignment)
  %fits = icmp ule i64 %axes, 6
  br i1 %fits, label %axis, label %refuse
axis:
  %i = phi i64 [ 0, %header ], [ %following, %record ]
  %place = phi ptr [ %first_axis, %header ], [ %after, %record ]
  %span = phi i64 [ 1, %header ], [ %wider, %record ]
  %more = icmp ult i64 %i, %axes
  br i1 %more, label %record, label %done
record:
  %size_at = getelementptr i64, ptr %shape, i64 %i
  %stride_at = getelementptr i64, ptr %strides, i64 %i
  %size = load i64, ptr %size_at
  %stride = load i64, ptr %stride_at
  %after = call ptr @put(ptr %place, i64 %size, i64 %stride)
  %steps = sub i64 %size, 1
  %reach = mul i64 %steps, %stride
  %wider = add i64 %span, %reach
  %following = add i64 %i, 1
  br label %axis
done:
  %bits_on_top = lshr i64 %kind, 11  ; The type's second byte counts its bits.
  %element_bytes = and i64 %bits_on_top, 31
  %bytes = mul i64 %span, %element_bytes
  %end = add i64 %address, %bytes
  call ptr @put(ptr %range, i64 %address, i64 %end)
  ret ptr %place
refuse:
  call void @PyErr_Clear()
  ret ptr null
}

; For each tensor whose range meets that of the one at `written`, write the pair and the distance between them.
define internal ptr @add_neighbours(ptr %ranges, i64 %count, i64 %written, ptr %next) {
entry:
  %own_at = getelementptr %Range, ptr %ranges, i64 %written
  %own = load %Range, ptr %own_at
  %start = extractvalue %Range %own, 0
  %end = extractvalue %Range %own, 1
  %row = mul i64 %written, %count
  br label %other
other:
  %j = phi i64 [ 0, %entry ], [ %following, %other ]
  %place = phi ptr [ %next, %entry ], [ %kept, %other ]
  %other_at = getelementptr %Range, ptr %ranges, i64 %j
  %range = load %Range, ptr %other_at
  %other_start = extractvalue %Range %range, 0
  %other_end = extractvalue %Range %range, 1
  %pair = add i64 %row, %j
  %distance = sub i64 %other_start, %start
  %after = call ptr @put(ptr %place, i64 %pair, i64 %distance)
  %starts_in_time = icmp ult i64 %other_start, %end
  %ends_in_time = icmp ugt i64 %other_end, %start
  %meet = and i1 %starts_in_time, %ends_in_time
  %kept = select i1 %meet, ptr %after, ptr %place
  %following = add i64 %j, 1
  %more = icmp ult i64 %following, %count
  br i1 %more, label %other, label %done
done:
  ret ptr %kept
}

define ptr @read_layouts(ptr %given, i64 %written, ptr %addresses) {
entry:
  %ranges = alloca [32 x %Range]
  %words = alloca [2560 x i64]  ; 16 for each tensor, and 2 for each pair.
  %count = call i64 @PyList_Size(ptr %given)
  br label %item
item:
  %i = phi i64 [ 0, %entry ], [ %following, %item_done ]
  %next = phi ptr [ %words, %entry ], [ %after, %item_done ]
  %object = call ptr @PyList_GetItem(ptr %given, i64 %i)
  %range = getelementptr %Range, ptr %ranges, i64 %i
  %is_none = icmp eq ptr %object, @_Py_NoneStruct
  br i1 %is_none, label %absent, label %present
absent:
  call ptr @put(ptr %range, i64 0, i64 0)
  %after_absent = call ptr @put(ptr %next, i64 0, i64 0)
  br label %item_done
present:
  %after_present = call ptr @describe(ptr %object, ptr %next, ptr %range)
  %refused = icmp eq ptr %after_present, null
  br i1 %refused, label %nothing, label %collect
collect:
  %address = load i64, ptr %range
  %number = call ptr @PyLong_FromUnsignedLongLong(i64 %address)
  %appended = call i32 @PyList_Append(ptr %addresses, ptr %number)
  call void @Py_DecRef(ptr %number)
  %out_of_memory = icmp ne i32 %appended, 0
  br i1 %out_of_memory, label %nothing, label %item_done
item_done:
  %after = phi ptr [ %after_absent, %absent ], [ %after_present, %collect ]
  %following = add i64 %i, 1
  %more = icmp ult i64 %following, %count
  br i1 %more, label %item, label %pool
pool:
  %w = phi i64 [ 0, %item_done ], [ %next_w, %pool ]
  %place = phi ptr [ %after, %item_done ], [ %last, %pool ]
  %last = call ptr @add_neighbours(ptr %ranges, i64 %count, i64 %w, ptr %place)
  %next_w = add i64 %w, 1
  %more_written = icmp ult i64 %next_w, %written
  br i1 %more_written, label %pool, label %done
done:
  %from = ptrtoint ptr %words to i64
  %to = ptrtoint ptr %last to i64
  %length = sub i64 %to, %from
  %layouts = call ptr @PyBytes_FromStringAndSize(ptr %words, i64 %length)
  ret ptr %layouts
nothing:
  %empty = call ptr @PyBytes_FromStringAndSize(ptr null, i64 0)
  ret ptr %empty
}
