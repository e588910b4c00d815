#include "formats/tensor.h"

bool tensor_add_dimension(tensor_form *form, int64_t size) {
    const double most_elements = 0x1p48;
    int64_t rows = form->dimensions ? form->rows * form->columns : 1;
    if (size < 0 || (double)rows * (double)size > most_elements)
        return false;
    form->leading = form->dimensions == 2 ? form->rows : 0;
    form->rows = rows;
    form->columns = size;
    form->dimensions++;
    return true;
}
